"""Tensors that an index, a class or a test is taken from, where 8 bits would change the answer."""

from collections.abc import Iterator, Mapping

import numpy as np

from hetq.calibrate.guards.flow import CASTS, ROUNDINGS, TESTS
from hetq.calibrate.margins import MARGIN, RANKS, rankings
from hetq.calibrate.statistics import Stats
from hetq.ir import ops
from hetq.ir.float_model import FloatModel
from hetq.ir.program import Program, Step, is_float

_CHANGED = 0.05
"""The share of the answers that rounding may change."""
_CHANGED_IN_SCORES = 0.2
"""Scores that are returned have other uses than their winner."""


def ruined_decisions(model: FloatModel, stats: Mapping[str, Stats]) -> set[str]:
    """Those tensors, and the ops that make them, as far back as the first product."""
    program, seeds = model.program, set(_ruined(model, stats))
    near = _up_to_a_product(program, seeds)
    readers = {s.name for name in seeds for s in program.users[name] if not is_float(s.value)}
    return (near | readers) & program.by_name.keys()


def _up_to_a_product(program: Program, seeds: set[str]) -> set[str]:
    reached = set(seeds)
    for step in reversed(program.steps):
        family = ops.family(step.base)
        if step.name in reached and family not in ops.HEAVY | ops.NORMS and "pool" not in family:
            reached.update(name for name in step.reads if is_float(program.values[name]))
    return reached


def _ruined(model: FloatModel, stats: Mapping[str, Stats]) -> Iterator[str]:
    program = model.program
    for name in rankings(model).keys() & stats.keys():
        if (leads := stats.get(name + MARGIN)) and (step := stats[name].step):
            # Two scores that are a share of a step apart round to a tie, which half of them lose.
            changed = leads.share(lambda lead, step=step: np.maximum(1 - 10**lead / step, 0) / 2)  # type: ignore[misc]
            picked = any(user.base in RANKS for user in program.users[name])
            offset = stats[name].high - stats[name].low < 64 * step
            if changed > _CHANGED if picked else offset and changed > _CHANGED_IN_SCORES:
                yield name
    for user in program.steps:
        if user.reads and (seen := stats.get(user.reads[0])) and _changes(user, seen) > _CHANGED:
            yield user.reads[0]


def _changes(step: Step, seen: Stats) -> float:
    """The share of the step's answers that rounding its input to 8 bits would change."""
    family = ops.family(step.base)
    to_index = family in CASTS and not is_float(step.value) and step.value.dtype.itemsize > 2
    if family in ROUNDINGS or to_index:
        return seen.step / 4
    if family in TESTS and isinstance(level := step.args[1], (int, float)) and level:
        return seen.share(lambda values: np.abs(values - level) < seen.step / 4)
    return 0
