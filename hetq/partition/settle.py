"""From the targets that a plan asks for to those that take the ops.

Prediction and confirmation both run `settle`. They differ only in who answers for a region.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from hetq.backends import registry
from hetq.backends.registry import Adapter
from hetq.calibrate.guards import Guards
from hetq.ir.float_model import FloatModel
from hetq.partition.answers import Answer, Lowered, Region, Rejection
from hetq.partition.regions import cut
from hetq.partition.sections import split
from hetq.plan import PORTABLE, Plan

_NOWHERE = ""
"""Where a unit goes when even portable kernels fail on it. No target has this name."""
_FUSED = Rejection("fused", "attention with a cache runs on ExecuTorch's fused CPU kernel")


@dataclass(frozen=True)
class Departure:
    """A unit's leaving a target."""

    target: str
    rejection: Rejection


@dataclass(frozen=True)
class Part:
    """A region on its target. In a key, it stands for the region alone."""

    target: str = field(repr=False)
    region: Region
    answer: Answer = field(repr=False)
    whole: int = field(default=0, repr=False)
    """Equal for the sections of what the user sees as one region."""

    @property
    def lowered(self) -> Lowered:
        """Only for a part that is known to have been lowered."""
        assert self.answer.lowered
        return self.answer.lowered


@dataclass(frozen=True)
class Partition:
    parts: tuple[Part, ...]
    """In running order."""
    moves: Mapping[str, tuple[Departure, ...]]
    spared: Mapping[str, str]
    """Why a unit is kept in float on a target that quantizes."""
    widened: Mapping[str, str]
    """Why a unit has 16 bits on a target of 8."""
    stranded: tuple[str, ...]
    """The units that nothing can lower."""


Answerer = Callable[[Sequence[Region]], Mapping[Region, Answer]]
"""Need not answer for the regions that keep their rejects while another is unsettled."""


def settle(
    model: FloatModel,
    reads: Mapping[str, Sequence[str]],
    plan: Plan,
    requested: Mapping[str, str],
    guards: Guards,
    answerer: Answerer,
) -> Partition:
    """`reads` has the units to place, each with those of them that it reads."""
    adapters = {
        PORTABLE: registry.adapter(registry.PORTABLE_TARGET, plan.rewrites),
        **registry.adapters(plan),
    }
    adapters[_NOWHERE] = adapters[PORTABLE]
    where = {unit: requested.get(unit, plan.default) for unit in reads}
    moves: dict[str, tuple[Departure, ...]] = {}
    needless: dict[str, str] = {}

    def move(unit: str, rejection: Rejection) -> None:
        target = where[unit]
        moves[unit] = (*moves.get(unit, ()), Departure(target, rejection))
        if adapters[target] == adapters[PORTABLE]:
            where[unit] = _NOWHERE
        else:
            where[unit] = PORTABLE if target == plan.default else plan.default

    def sections(target: str, units: tuple[str, ...]) -> Iterator[Region]:
        adapter: Adapter = adapters[target]
        keeps = target in (plan.default, PORTABLE, _NOWHERE) and adapter.kind.takes_float
        never = adapter.kind.never_takes if keeps and plan.rewrites else None
        for some in split(model, units, never) if never else [units]:
            region = Region.guarded(adapter, some, guards)
            floats = tuple(unit for unit in some if unit in needless or unit in region.spared)
            yield replace(region, spared=floats, keeps_rejects=keeps)

    for unit in model.fused.intersection(where):
        if adapters[where[unit]] != adapters[PORTABLE]:
            moves[unit], where[unit] = (Departure(where[unit], _FUSED),), PORTABLE
    while True:
        for unit in filter(where.__contains__, guards.at_8_bits):
            while not (adapter := adapters[where[unit]]).kind.takes_float and unit in guards.on(
                adapter
            ):
                reason = f"it must stay in float: {guards.on(adapter)[unit]}"
                move(unit, Rejection("guarded", reason, needs_more_bits=unit not in guards.always))
        labels = {unit: (model.method_of.get(unit), target) for unit, target in where.items()}
        cuts = [
            (target, region, whole)
            for whole, ((_, target), units) in enumerate(cut(reads, labels))
            if target != _NOWHERE
            for region in sections(target, units)
        ]
        regions = [region for _, region, _ in cuts]
        answers = answerer(regions)
        unsettled = [r for r in regions if r in answers and not answers[r].verdicts.settled(r)]
        if not unsettled:
            break
        # A region that keeps its rejects is about to receive ops, so its answer is out of date.
        for stale in [r for r in unsettled if not r.keeps_rejects] or unsettled:
            verdicts = answers[stale].verdicts
            for unit, rejection in verdicts.leaving(stale).items():
                move(unit, rejection)
            if stale.keeps_rejects:
                reason = "it runs on portable kernels, which gain nothing from quantized weights"
                needless |= dict.fromkeys(verdicts.needlessly_quantized, reason)

    parts = tuple(Part(target, r, answers[r], whole) for target, r, whole in cuts)
    kept = {
        unit: needless.get(unit) or guards.at_8_bits[unit]
        for part in parts
        for unit in part.region.spared
    }
    widened = {unit: guards.at_8_bits[unit] for part in parts for unit in part.region.widened}
    stranded = tuple(unit for unit, target in where.items() if target == _NOWHERE)
    return Partition(parts, moves, kept, widened, stranded)
