"""What a linked plan costs, by measuring here, by estimates, or from the device's own ETDump."""

import math
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from hetq.analysis.cost.spans import Pricing
from hetq.analysis.placed import PlacedModel
from hetq.compile.engine import Engine
from hetq.errors import InputError
from hetq.jobs.job import Work
from hetq.link.program import link
from hetq.link.splice import step_name
from hetq.partition.settle import Part
from hetq.results.costs import Costs, Span
from hetq.run.timing import ReadETDump, TimeOnHost, Times

_MOST_BYTES = 64_000_000


@dataclass(frozen=True)
class Trace:
    """An ETDump from the device, and the rate of the clock that its ticks count."""

    etdump: bytes
    mhz: float

    @staticmethod
    def read(source: str | os.PathLike[str] | bytes, mhz: float) -> "Trace":
        if not 0 < mhz < math.inf:
            raise InputError(f"The ETDump's clock cannot run at {mhz} MHz.")
        try:
            size = len(source) if isinstance(source, bytes) else Path(source).stat().st_size
            if size > _MOST_BYTES:
                raise InputError("The ETDump is over 64 MB. Record fewer runs, and no tensors.")
            return Trace(source if isinstance(source, bytes) else Path(source).read_bytes(), mhz)
        except OSError as error:
            raise InputError(f"Cannot read {source!s}: {error.strerror}.") from None


def costs(engine: Engine, linked: PlacedModel, work: Work, trace: Trace | None = None) -> Costs:
    parts = linked.partition.parts
    traced = _traced(engine, linked, trace, work) if trace else None
    return priced(linked, time_on_host(engine, parts, work), traced)


def priced(
    linked: PlacedModel, host: Sequence[Times], traced: Sequence[Times] | None = None
) -> Costs:
    model, plan = linked.model, linked.plan
    spans = tuple(
        span
        for n, part in enumerate(linked.partition.parts)
        for span in Pricing(model, plan, part, n, host[n], traced[n] if traced else None).spans()
    )
    return Costs(spans, tuple(unknowns(spans)))


def time_on_host(engine: Engine, parts: Sequence[Part], work: Work) -> list[Times]:
    return engine.jobs.run([TimeOnHost(engine.stored, parts, engine.samples)], work, "timing")[0]


def _traced(engine: Engine, linked: PlacedModel, trace: Trace, work: Work) -> list[Times]:
    parts = linked.partition.parts
    job = ReadETDump(link(engine, parts, linked.ends), trace.etdump)
    [ticks] = engine.jobs.run([job], work, "timing")
    return [
        {s.name: ticks[step_name(number, s.name)] / trace.mhz / 1e6 for s in lowered.edge.steps}
        for number, part in enumerate(parts)
        if (lowered := part.answer.lowered)
    ]


def unknowns(spans: Iterable[Span]) -> Iterator[str]:
    """What has no figure on the device, and how to give it one."""
    missing = [span for span in spans if span.device is None]
    if any(span.host and span.on_cpu for span in missing):
        yield (
            "The plan does not say what the device's CPU costs, so work on the CPU is known only "
            "on this host. Give device.cpu or device.cpu_times_host."
        )
    delegates = (
        span for span in missing if span.kind == "delegate" and not (span.host and span.on_cpu)
    )
    for target in dict.fromkeys(span.target for span in delegates):
        yield f"The cost of {target} is unknown. Give it a speed in the plan, or load an ETDump."
    if any(span.kind == "transfer" for span in missing):
        yield (
            "The plan does not say what a transfer to or from an NPU costs. Give device.transfers: "
            "{} if they share the CPU's memory."
        )
