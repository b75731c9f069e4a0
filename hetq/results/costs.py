"""What a plan costs. Time on this host and time on the device are two clocks, never added."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal

from hetq.graph.model import Graph
from hetq.plan import PORTABLE
from hetq.results.result import Estimate, Result

Clock = Literal["host", "device"]
CLOCKS: tuple[Clock, ...] = ("host", "device")
SpanKind = Literal["delegate", "portable", "conversion", "transfer"]


@dataclass(frozen=True, slots=True)
class Figure:
    seconds: float
    source: str
    """Such as "measured on this host" or "estimated by Vela"."""


@dataclass(frozen=True, slots=True)
class Span:
    """One stretch of an inference."""

    kind: SpanKind
    region: int
    """Counted in running order."""
    target: str
    nodes: tuple[str, ...]
    tensor: str | None
    """What a conversion or a transfer handles, if it passes into or out of the region."""
    nbytes: int
    """Read and written."""
    host: Figure | None
    device: Figure | None
    estimate: Estimate | None = None
    on_cpu: bool = True

    def on(self, clock: Clock) -> Figure | None:
        return self.host if clock == "host" else self.device

    def shares(self, graph: Graph) -> dict[str, float]:
        """A delegate is timed whole, so its ops share that by their MACs and outputs."""
        nodes = (graph.nodes[name] for name in self.nodes)
        work = {n.name: 1 + n.macs + sum(t.nbytes for t in n.outputs) for n in nodes}
        whole = sum(work.values())
        return {name: own / whole for name, own in work.items()}


@dataclass(frozen=True, slots=True)
class Total:
    seconds: float
    complete: bool
    """If not, `seconds` covers only the spans that have a figure on this clock."""
    sources: tuple[str, ...]

    def __str__(self) -> str:
        if not self.sources:
            return "unknown"
        return duration(self.seconds) if self.complete else f"{duration(self.seconds)} + unknown"


def total(spans: Iterable[Span], clock: Clock) -> Total:
    figures = [span.on(clock) for span in spans]
    known = [figure for figure in figures if figure]
    sources = tuple(dict.fromkeys(figure.source for figure in known))
    return Total(sum(figure.seconds for figure in known), len(known) == len(figures), sources)


def unit_of(seconds: float) -> tuple[str, float]:
    """The unit that suits this time, and its length in seconds."""
    return next((u for u in (("s", 1.0), ("ms", 1e-3)) if seconds >= u[1]), ("µs", 1e-6))


def duration(seconds: float) -> str:
    unit, size = unit_of(seconds)
    value = seconds / size
    return f"{value:.{0 if value >= 100 else 1 if value >= 10 else 2}f} {unit}"


@dataclass(frozen=True, slots=True)
class Fallback:
    """Ops of one kind that run, wholly or in part, elsewhere than the plan asked."""

    op: str
    runs_on: str
    nodes: tuple[str, ...]
    time: Total
    """Of what fell back. It is on the device if all fallbacks have a figure there."""


def fallbacks(result: Result, graph: Graph, spans: Sequence[Span] = ()) -> tuple[Fallback, ...]:
    """The dearest first. Without `spans` they have no times, and the most numerous come first."""
    groups = defaultdict(list)
    for node in result.nodes.values():
        if node.fell_back:
            runs_on = PORTABLE if node.actual == node.requested else node.actual
            groups[node.op.removeprefix("aten.").partition(".")[0], runs_on].append(node.name)
    kind_of = {(name, kind[1]): kind for kind, names in groups.items() for name in names}
    shares = [
        (kind_of[name, span.target], span, share)
        for span in spans
        for name, share in span.shares(graph).items()
        if (name, span.target) in kind_of
    ]
    clock: Clock = "device" if all(span.device for _, span, _ in shares) else "host"

    def time(kind: tuple[str, str]) -> Total:
        own = [(span, share) for each, span, share in shares if each == kind]
        seconds = sum(share * figure.seconds for span, share in own if (figure := span.on(clock)))
        return replace(total((span for span, _ in own), clock), seconds=seconds)

    found = (Fallback(*kind, tuple(names), time(kind)) for kind, names in groups.items())
    return tuple(sorted(found, key=lambda each: (-each.time.seconds, -len(each.nodes))))


@dataclass(frozen=True)
class Costs:
    spans: tuple[Span, ...]
    """In running order."""
    notes: tuple[str, ...]
    """What is unknown, and what to add to the plan."""
    fallbacks: tuple[Fallback, ...] = ()

    @property
    def host(self) -> Total:
        return total(self.spans, "host")

    @property
    def device(self) -> Total:
        return total(self.spans, "device")

    @property
    def regions(self) -> dict[int, list[Span]]:
        """The spans of each region, without those at its ends."""
        regions = defaultdict(list)
        for span in self.spans:
            if span.tensor is None:
                regions[span.region].append(span)
        return dict(regions)

    @property
    def boundaries(self) -> dict[str, list[Span]]:
        """The conversions and transfers of each tensor that enters or leaves a region."""
        boundaries = defaultdict(list)
        for span in self.spans:
            if span.tensor is not None:
                boundaries[span.tensor].append(span)
        return dict(boundaries)

    def heaviest_boundaries(self, most: int) -> list[tuple[str, list[Span]]]:
        """By the bytes that their conversions and transfers move."""
        ranked = sorted(self.boundaries.items(), key=lambda b: -sum(s.nbytes for s in b[1]))
        return ranked[:most]

    def by_node(self, graph: Graph, clock: Clock) -> dict[str, float]:
        """Seconds."""
        seconds: dict[str, float] = defaultdict(float)
        for span in self.spans:
            if figure := span.on(clock):
                for name, share in span.shares(graph).items():
                    seconds[name] += figure.seconds * share
        return dict(seconds)

    def to_dict(self) -> dict[str, Any]:
        def totals(spans: Iterable[Span]) -> dict[str, Any]:
            sums = {clock: total(spans, clock) for clock in CLOCKS}
            return {clock: asdict(each) if each.sources else None for clock, each in sums.items()}

        return {
            "total": totals(self.spans),
            "regions": [{"region": n, **totals(spans)} for n, spans in self.regions.items()],
            "boundaries": [{"tensor": t, **totals(spans)} for t, spans in self.boundaries.items()],
            "spans": list(map(asdict, self.spans)),
            "fallbacks": list(map(asdict, self.fallbacks)),
            "notes": list(self.notes),
        }
