"""Each block on each target: really lowered, once for all blocks of one structure."""

from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass

from hetq.backends import registry
from hetq.compile.engine import Engine
from hetq.ir import ops
from hetq.jobs.job import Work, key_of
from hetq.partition.answers import Lowered, Region
from hetq.partition.probes import structure
from hetq.partition.settle import Part
from hetq.plan import Plan
from hetq.search.blocks import Units

Choice = tuple[int, str]
"""A block's number, and a target."""
_AT_ONCE = 16


@dataclass(frozen=True, eq=False)
class Lowering:
    """Some units on a target, with what that target rejects moved as it would be in a plan."""

    units: Units
    target: str
    parts: tuple[Part, ...]
    falls_back: bool

    def regions(self, twin: Units) -> list[Region]:
        """Its regions, for other units of the same structure."""
        like = dict(zip(self.units, twin, strict=True)).__getitem__
        return [part.region.renamed(like) for part in self.parts]


def lower_each(
    engine: Engine, plan: Plan, wanted: Iterable[tuple[Units, str]], work: Work
) -> dict[tuple[Units, str], Lowering]:
    """Leaves out those that give no program that could run."""
    guards, adapters = engine.calibrate(work).guards, registry.adapters(plan)

    def likeness(units: Units, target: str) -> str:
        guarded = [(unit in guards.always, unit in guards.at_8_bits) for unit in units]
        ends = engine.model.region(units)
        returned = [step.name in ends.returned for step in ends.steps]
        return key_of(structure(engine.model, units), guarded, returned, target)

    def unloadable(one: Lowered) -> bool:
        return not engine.model.custom.issuperset(map(ops.namespace, one.kernelless.values()))

    def lower(units: Units, target: str) -> Lowering | None:
        # Each has its own work, or it would end the others' interest in their jobs.
        own = Work(work.current)
        try:
            partition = engine.place(units, plan, dict.fromkeys(units, target), own)
        finally:
            engine.jobs.release(own)
        parts = partition.parts
        lowered = (part.answer.lowered for part in parts)
        if partition.stranded or any(one is None or unloadable(one) for one in lowered):
            return None
        left = any(p.answer.verdicts.rejected or p.answer.verdicts.partly for p in parts)
        return Lowering(units, target, parts, left or bool(partition.moves))

    alike: dict[str, list[tuple[Units, str]]] = {}
    for units, target in wanted:
        if not adapters[target].kind.missing():
            alike.setdefault(likeness(units, target), []).append((units, target))
    found: dict[tuple[Units, str], Lowering] = {}
    with ThreadPoolExecutor(_AT_ONCE) as pool:
        futures = {pool.submit(lower, *members[0]): members for members in alike.values()}
        try:
            for done, future in enumerate(as_completed(futures), 1):
                if lowering := future.result():
                    found |= dict.fromkeys(futures[future], lowering)
                work.report("surveying", done, len(futures))
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
    return {key: found[key] for members in alike.values() for key in members if key in found}


def survey(
    engine: Engine,
    plan: Plan,
    blocks: Sequence[Units],
    pinned: Mapping[str, str],
    work: Work,
) -> dict[Choice, Lowering]:
    """The choices that are open to a search, in order."""
    choices = [
        (number, target)
        for number, units in enumerate(blocks)
        for target in plan.targets
        if pinned.get(units[0], target) == target
    ]
    found = lower_each(engine, plan, ((blocks[n], target) for n, target in choices), work)
    return {(n, t): found[blocks[n], t] for n, t in choices if (blocks[n], t) in found}
