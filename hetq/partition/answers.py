"""What goes to the lowering of one region, and what comes back."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from hetq.backends.registry import Adapter
from hetq.calibrate.guards import Guards
from hetq.graph.model import QParams
from hetq.ir.program import Program
from hetq.jobs.blobs import Parcel

Cause = Literal[
    "rejected",
    "guarded",
    "fused",
    "undecomposed",
    "raised",
    "unrunnable",
    "crashed",
    "hung",
    "internal",
    "misfit",
]
"""The last two are hetq's own faults: an exception, and a hook that does not fit its library."""


@dataclass(frozen=True)
class Handoff:
    """The tensors that a region takes and gives as integers, and not as floats."""

    takes: tuple[tuple[str, QParams], ...] = ()
    adopts: tuple[str, ...] = ()
    """Of those that it takes, the ones whose grid replaces its own choice."""
    gives: tuple[str, ...] = ()
    only_as_integers: tuple[str, ...] = ()
    """Of those that it gives, the ones that nothing needs in float."""


@dataclass(frozen=True)
class Region:
    """Units to be lowered together. It is the key of its result, so it holds no target's name."""

    adapter: Adapter
    units: tuple[str, ...]
    spared: tuple[str, ...] = ()
    """Units that stay in float."""
    keeps_rejects: bool = False
    """Whether a rejected op stays where it is, on portable kernels, as in the stock flow."""
    handoff: Handoff = Handoff()
    widened: tuple[str, ...] = ()
    """Units whose activations have 16 bits, where the others' have 8."""

    @staticmethod
    def guarded(adapter: Adapter, units: tuple[str, ...], guards: Guards) -> "Region":
        """With the bits that each unit needs."""
        floats, wide = guards.on(adapter), guards.widened_on(adapter)
        return Region(adapter, units, _among(units, floats), widened=_among(units, wide))

    def cut_to(self, units: tuple[str, ...]) -> "Region":
        """Some of its units, to be compiled whatever the partitioner rejects."""
        spared, widened = _among(self.spared, units), _among(self.widened, units)
        return Region(self.adapter, units, spared, True, widened=widened)

    def renamed(self, name: Callable[[str], str]) -> "Region":
        own = self.units, self.spared, self.widened
        units, spared, widened = (tuple(map(name, some)) for some in own)
        return replace(self, units=units, spared=spared, widened=widened)


def _among(units: tuple[str, ...], chosen: Collection[str]) -> tuple[str, ...]:
    return tuple(unit for unit in units if unit in chosen)


@dataclass(frozen=True)
class Rejection:
    """Why a backend does not run an op, or a part of it."""

    cause: Cause
    reason: str
    """A clause that can follow "because"."""
    detail: str | None = None
    """The backend's own words."""
    culprits: tuple[str, ...] = ()
    """For a failure: the fewest units that were found to reproduce it."""
    follows: bool = False
    """Whether the op only goes with another that was rejected."""
    needs_more_bits: bool = False
    """Whether a guard would let it be quantized to 16 bits."""


@dataclass(frozen=True)
class Verdicts:
    """What a partitioner made of a region, by unit. A unit that is not named was taken whole."""

    rejected: Mapping[str, Rejection] = field(default_factory=dict)
    partly: Mapping[str, Rejection] = field(default_factory=dict)
    """Taken, but with a part left on portable kernels."""
    needlessly_quantized: tuple[str, ...] = ()
    """Rejected after its weights were quantized."""

    def leaving(self, region: Region) -> dict[str, Rejection]:
        """The units that must go elsewhere."""
        return {
            unit: rejection
            for unit, rejection in self.rejected.items()
            if not (region.keeps_rejects and rejection.cause == "rejected")
        }

    def settled(self, region: Region) -> bool:
        return not self.leaving(region) and set(self.needlessly_quantized) <= set(region.spared)


@dataclass(frozen=True)
class Lowered:
    """A region after quantizing and compiling. Both programs have the region's signature."""

    quantized: Program
    edge: Program
    gives: tuple[str, ...]
    """The model's tensors that the programs return."""
    delegates: Mapping[str, tuple[str, ...]]
    """The units in each delegate, by the name of the step that calls it."""
    output_qparams: Mapping[str, QParams]
    """By op of the user's graph."""
    input_qparams: Mapping[str, Mapping[str, QParams]]
    """By op, and then by the op or the weight that it reads."""
    repairs: Mapping[str, str]
    """What was done to avoid a known fault, by op."""
    rewrites: Mapping[str, str]
    """What an op became, so that the target takes more of it."""
    recoveries: Mapping[str, Sequence[str]]
    """What was done to win back accuracy, by op."""
    kernelless: Mapping[str, str]
    """The operator that is left with no runtime kernel, by op."""
    contents: Parcel = field(repr=False)
    """The new weights and the compiled code."""

    def changes(self, op: str) -> tuple[str, ...]:
        return tuple(filter(None, (self.rewrites.get(op), *self.recoveries.get(op, ()))))


@dataclass(frozen=True)
class Answer:
    """`lowered` is None if the verdicts call for another cut, or are only a prediction."""

    verdicts: Verdicts
    lowered: Lowered | None = None
    failure: Rejection | None = None
