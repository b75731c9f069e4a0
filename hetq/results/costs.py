"""What a plan costs. Time on this host and time on the device are two clocks, never added."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from typing import Any, Literal

from hetq.graph.model import Graph
from hetq.results.result import Estimate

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


@dataclass(frozen=True)
class Costs:
    spans: tuple[Span, ...]
    """In running order."""
    notes: tuple[str, ...]
    """What is unknown, and what to add to the plan."""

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
        """Seconds. A delegate is timed whole, so its ops share that by their MACs and outputs."""
        seconds: dict[str, float] = defaultdict(float)
        for span in self.spans:
            if figure := span.on(clock):
                nodes = (graph.nodes[name] for name in span.nodes)
                work = {n.name: 1 + n.macs + sum(t.nbytes for t in n.outputs) for n in nodes}
                whole = sum(work.values())
                for name, share in work.items():
                    seconds[name] += figure.seconds * share / whole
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
            "notes": list(self.notes),
        }
