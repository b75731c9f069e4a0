"""Tensors that no one 8-bit grid can hold, as their scale differs by part, size or call."""

from collections.abc import Mapping
from typing import Any

from hetq.calibrate.guards.flow import downstream, upstream
from hetq.calibrate.margins import DRIFT
from hetq.calibrate.statistics import Stats
from hetq.ir import ops
from hetq.ir.float_model import FloatModel
from hetq.ir.program import Program, Step, is_float

_UNEVEN = 16
"""A part with this many times less range than the whole loses four of its eight bits."""
_FAINT = 5
"""In steps. A part with a lower RMS is left under 25 dB."""
_SWING = 6
_SUMS = ops.MATMULS | {"sum", "cumsum", "einsum", "linalg_vector_norm"}
_SLOW = 16
"""In steps. State that changes by less in a call sticks, or gathers rounding errors."""


def uneven_joins(program: Program, stats: Mapping[str, Stats]) -> set[str]:
    """A detector's `cat([boxes * 640, scores])`, with all that moves or reads it."""
    varying = downstream(program, program.inputs, lambda step: True)

    def uneven(step: Step) -> bool:
        whole = stats[step.name].step
        parts = (stats[name] for name in step.reads if name in stats and name in varying)
        return any(0 < _UNEVEN * part.step < whole and part.rms < _FAINT * whole for part in parts)

    joins = [s.name for s in program.steps if s.base in ops.JOINS and s.name in stats and uneven(s)]
    return _with_readers(
        program, joins, lambda step: ops.family(step.base) in ops.MOVES | ops.JOINS
    )


def growing_sums(program: Program, stats: Mapping[str, Stats]) -> set[str]:
    """Sums over a dynamic axis, and what follows for as long as it grows with them."""

    def over_a_size(step: Step) -> bool:
        read = _symbols(program.values[step.reads[0]])
        return bool(read if step.base == "cumsum" else read - _symbols(step.value))

    sums = [
        step.name
        for step in program.steps
        if step.base in _SUMS and step.reads and _swing(stats, step.name) > _SWING
        if over_a_size(step)
    ]
    return _with_readers(program, sums, lambda step: _swing(stats, step.name) > _SWING / 2)


def slow_state(model: FloatModel, stats: Mapping[str, Stats]) -> set[str]:
    """The loop of a buffer that builds up over many calls, and what grows with it."""
    program, found = model.program, set[str]()
    for name, written in zip(model.writes, program.outputs, strict=False):
        drift, new = stats.get(name + DRIFT), getattr(written, "name", "")
        if drift and new in stats and 0 < drift.rms < _SLOW * stats[new].step:
            loop = downstream(program, [name], bool) & upstream(program, [new], bool)
            found |= loop | downstream(program, loop, lambda s: _swing(stats, s.name) > _SWING)
    return _with_readers(program, found, lambda step: False)


def _with_readers(program: Program, seeds: Any, passes: Any) -> set[str]:
    """A quantized op rounds its input too, so the ops that read such a tensor must not be one."""
    reached = set(seeds)
    for step in program.steps:
        several = isinstance(step.value, tuple)
        if (several or is_float(step.value)) and passes(step) and reached.intersection(step.reads):
            reached.add(step.name)
    readers = {user.name for name in reached for user in program.users[name]}
    return (reached | readers) & program.by_name.keys()


def _swing(stats: Mapping[str, Stats], name: str) -> float:
    return stats[name].swing if name in stats else 0


def _symbols(value: Any) -> set[Any]:
    return {s for size in getattr(value, "shape", ()) for s in getattr(size, "free_symbols", ())}
