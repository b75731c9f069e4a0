"""What a linked plan costs, by measuring here, by estimates, or from the device's own ETDump."""

import math
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from hetq.analysis.cost.spans import ON_THE_DEVICE, Pricing
from hetq.analysis.placed import PlacedModel
from hetq.backends import registry
from hetq.compile.engine import Engine
from hetq.errors import InputError
from hetq.jobs.job import Work
from hetq.link.program import link, spliced
from hetq.link.splice import step_name
from hetq.partition.settle import Part
from hetq.plan import Plan
from hetq.results.costs import Costs, Span
from hetq.run.timing import ReadETDump, TimeOnHost, Times

MOST_BYTES = 64_000_000
_NANOSECONDS = 1000.0


@dataclass(frozen=True)
class Trace:
    """An ETDump from the device, and the rate of the clock that its ticks count."""

    etdump: bytes
    mhz: float
    source: str = ON_THE_DEVICE

    @staticmethod
    def read(source: str | os.PathLike[str] | bytes, mhz: float) -> "Trace":
        if not 0 < mhz < math.inf:
            raise InputError(f"The ETDump's clock cannot run at {mhz} MHz.")
        try:
            size = len(source) if isinstance(source, bytes) else Path(source).stat().st_size
            if size > MOST_BYTES:
                raise InputError("The ETDump is over 64 MB. Record fewer runs, and no tensors.")
            return Trace(source if isinstance(source, bytes) else Path(source).read_bytes(), mhz)
        except OSError as error:
            raise InputError(f"Cannot read {source!s}: {error.strerror}.") from None


def clock(plan: Plan, mhz: float | None) -> tuple[float, tuple[str, ...]]:
    """The rate of an ETDump's ticks: as given, or the device's. With a note if it is assumed."""
    if mhz is not None or not (profile := registry.profile_of(plan)):
        return _NANOSECONDS if mhz is None else mhz, ()
    if (rate := profile.etdump_mhz) is None:
        raise InputError(
            f"The profile of {profile.title} has no etdump_mhz. Add it, or give the ETDump's clock."
        )
    note = f"The ETDump's ticks count at {rate:g} MHz, as the profile of {profile.title} says."
    return rate, () if rate == _NANOSECONDS else (note,)


def costs(engine: Engine, linked: PlacedModel, work: Work, trace: Trace | None = None) -> Costs:
    parts = linked.partition.parts
    traced = _traced(engine, linked, trace, work) if trace else None
    source = trace.source if trace else ON_THE_DEVICE
    return priced(linked, time_on_host(engine, parts, work), traced, source)


def priced(
    linked: PlacedModel,
    host: Sequence[Times],
    traced: Sequence[Times] | None = None,
    source: str = ON_THE_DEVICE,
) -> Costs:
    model, plan = linked.model, linked.plan
    kept = spliced(model, linked.partition.parts, linked.ends, "edge").by_name
    spans = tuple(
        span
        for n, part in enumerate(linked.partition.parts)
        for span in Pricing(
            model, plan, part, part.whole, host[n], traced[n] if traced else None, source
        ).spans({name for name in part.lowered.edge.by_name if step_name(n, name) not in kept})
    )
    return Costs(spans, tuple(unknowns(spans)))


def time_on_host(engine: Engine, parts: Sequence[Part], work: Work) -> list[Times]:
    return engine.jobs.run([TimeOnHost(engine.stored, parts, engine.samples)], work, "timing")[0]


def _traced(engine: Engine, linked: PlacedModel, trace: Trace, work: Work) -> list[Times]:
    parts = linked.partition.parts
    job = ReadETDump(link(engine, parts, linked.ends), trace.etdump)
    [ticks] = engine.jobs.run([job], work, "timing")
    return [
        {n: ticks.get(step_name(number, n), 0) / trace.mhz / 1e6 for n in lowered.edge.by_name}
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
    if any(span.kind == "portable" and not span.host for span in missing):
        yield "This host has no kernel for a custom operator, so its time is in no total here."
    if any(span.kind == "transfer" for span in missing):
        yield (
            "The plan does not say what a transfer to or from an NPU costs. Give device.transfers: "
            "{} if they share the CPU's memory."
        )
