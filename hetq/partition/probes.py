"""Verdicts ahead of time: each distinct block of the model is shown once to each target."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import groupby

from hetq.backends.registry import Adapter
from hetq.calibrate.guards import Guards
from hetq.ir import ops
from hetq.ir.float_model import FloatModel
from hetq.ir.program import Ref, Weight
from hetq.jobs.job import key_of
from hetq.partition.answers import Region, Rejection, Verdicts
from hetq.trees import map_leaves

_BLOCK = 64
"""The most units in a block."""
_CONTEXT = 3
"""Units from each side that a probe includes, since a verdict may depend on the neighbours."""


class Probes:
    def __init__(self, model: FloatModel) -> None:
        self._model = model
        order = [unit for unit in model.reads if unit not in model.fused]
        self._blocks: dict[str, tuple[str, ...]] = {}
        """The units to probe, by their structure's hash."""
        self._stand_in: dict[str, tuple[str, str]] = {}
        """For each unit: its block's hash, and the unit that is probed in its place."""
        firsts: dict[str, list[str]] = {}
        start = 0
        for block in _blocks(model, order, 0):
            shape = structure(model, block)
            if firsts.setdefault(shape, block) is block:
                around = order[max(0, start - _CONTEXT) : start + len(block) + _CONTEXT]
                self._blocks[shape] = tuple(around)
            self._stand_in |= {
                u: (shape, twin) for u, twin in zip(block, firsts[shape], strict=True)
            }
            start += len(block)
        self._known: dict[Adapter, dict[str, Verdicts]] = defaultdict(dict)

    def wanted(
        self, adapter: Adapter, units: Sequence[str] | None, guards: Guards
    ) -> dict[str, Region]:
        """The probes that are still needed for these units, or for all, by block."""
        shapes = (
            self._blocks
            if units is None
            else {self._stand_in[unit][0]: None for unit in units if unit in self._stand_in}
        )
        return {
            shape: Region.guarded(adapter, self._blocks[shape], guards)
            for shape in shapes
            if shape not in self._known[adapter]
        }

    def learn(self, adapter: Adapter, shape: str, verdicts: Verdicts) -> None:
        self._known[adapter][shape] = verdicts

    def unknown(self, adapter: Adapter, unit: str) -> bool:
        return unit in self._stand_in and self._stand_in[unit][0] not in self._known[adapter]

    def guess(self, region: Region) -> Verdicts:
        """A unit that has not been probed is taken to be accepted."""
        known = self._known[region.adapter]
        rejected, partly = {}, {}
        for unit in filter(self._stand_in.__contains__, region.units):
            shape, twin = self._stand_in[unit]
            if verdicts := known.get(shape):
                if twin in verdicts.rejected:
                    rejected[unit] = verdicts.rejected[twin]
                elif twin in verdicts.partly:
                    partly[unit] = verdicts.partly[twin]
        if not region.adapter.kind.takes_moves_alone:
            taken = [unit for unit in region.units if unit not in rejected]
            steps = (step for unit in taken for step in self._model.steps[unit])
            if all(ops.family(step.base) in ops.RESHAPES for step in steps):
                rejected |= dict.fromkeys(taken, _IDLE)
        return Verdicts(rejected, partly)


_IDLE = Rejection("rejected", "it only reshapes, and no op around it is on the same target")


def _blocks(model: FloatModel, units: list[str], depth: int) -> Iterator[list[str]]:
    """Runs of units that follow the module tree, so that a repeated module gives equal blocks."""
    if len(units) <= _BLOCK:
        yield units
        return
    small: list[str] = []
    for scope, members in groupby(units, lambda u: model.steps[u][0].scope[depth : depth + 1]):
        run = list(members)
        if len(run) + len(small) > _BLOCK or len(run) > _BLOCK // 4:
            yield from [small] if small else []
            small = []
        if len(run) <= _BLOCK // 4:
            small += run
        elif scope:
            yield from _blocks(model, run, depth + 1)
        else:
            yield from (run[start : start + _BLOCK] for start in range(0, len(run), _BLOCK))
    yield from [small] if small else []


def structure(model: FloatModel, units: Sequence[str]) -> str:
    """A hash that is equal for units that differ only in their names and their weights' values."""
    numbers: dict[str, int] = {}

    def anonymous(leaf: Ref | Weight) -> object:
        if isinstance(leaf, Weight):
            return leaf.spec
        return numbers.get(leaf.name) or model.program.values[leaf.name]

    described = []
    for step in (step for unit in units for step in model.steps[unit]):
        described.append((step.op, map_leaves((step.args, step.kwargs), (Ref, Weight), anonymous)))
        numbers[step.name] = len(described)
    return key_of(described)
