"""Following a tensor's values through the graph."""

from collections.abc import Callable, Iterable

from hetq.ir import ops
from hetq.ir.program import Program, Step, is_float

FILLS = {"full", "full_like", "new_full", "fill", "scalar_tensor", "masked_fill", "where", "pad"}
CASTS = {"to", "_to", "type_as"}
TESTS = {"lt", "le", "gt", "ge"}
ROUNDINGS = {"floor", "ceil", "round", "trunc"}
CARRIERS = (
    ops.MOVES
    | FILLS
    | CASTS
    | {"add", "sub", "rsub", "mul", "div", "neg", "cat", "stack", "repeat", "triu", "tril"}
    | {"index", "index_select", "gather", "copy", "slice_scatter", "maximum", "minimum"}
)
"""Ops whose output keeps the size of their inputs' values."""


def downstream(program: Program, seeds: Iterable[str], passes: Callable[[Step], bool]) -> set[str]:
    reached = set(seeds)
    for step in program.steps:
        if passes(step) and is_float(step.value) and not reached.isdisjoint(step.reads):
            reached.add(step.name)
    return reached


def upstream(program: Program, seeds: Iterable[str], passes: Callable[[Step], bool]) -> set[str]:
    reached = set(seeds)
    for step in reversed(program.steps):
        if step.name in reached:
            reached.update(
                n for n in step.reads if n in program.inputs or passes(program.by_name[n])
            )
    return reached
