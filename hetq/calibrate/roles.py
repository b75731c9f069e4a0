"""The job of each of a model's outputs, as far as the ops that make it tell."""

from dataclasses import dataclass
from typing import Any

import torch

from hetq.ir import ops
from hetq.ir.float_model import FloatModel
from hetq.ir.program import Program, Ref, Spec, Step, is_float
from hetq.results.accuracy import OutputKind

_SOFTMAXES = {"softmax", "_softmax", "log_softmax", "_log_softmax"}
_PROBABILITIES = {"softmax", "_softmax", "sigmoid", "hardsigmoid"}
_RECTIFIERS = ops.CLAMPS | {"silu", "gelu", "hardswish", "leaky_relu", "mish", "softplus"}
_MOST_SLICES = 4096
_HEAD = 16
"""A rectified output with more slices than this holds features, some of which are always off."""


@dataclass(frozen=True)
class Role:
    kind: OutputKind
    axis: int | None = None
    """Of the classes, for scores. Of the members, for a set."""
    sliced: tuple[int, ...] = ()
    """The axes along which every slice must keep its signal."""
    ragged: bool = False
    """Whether its shape depends on the values, as after a threshold."""


def roles(model: FloatModel) -> list[Role | None]:
    """None for an output that is a constant."""
    return [_role(model, out.name) if isinstance(out, Ref) else None for out in model.outputs]


def maker(program: Program, name: str, through: Any = ops.MOVES) -> Step | None:
    """The last op before the tensor that does more than pass values on."""
    step = program.by_name.get(name)
    while step and ops.family(step.base) in through and step.reads:
        step = program.by_name.get(step.reads[0])
    return step


def _role(model: FloatModel, name: str) -> Role:
    program, value = model.program, model.program.values[name]
    shape = value.shape if isinstance(value, Spec) else ()
    symbols = {s for size in shape for s in getattr(size, "free_symbols", ())}
    ragged = not symbols <= model.input_symbols.keys()
    last = maker(program, name)
    if not is_float(value) and not _measures(program, value, last):
        if last and last.base == "topk" and last.value[1].shape == shape:
            return Role("set", last.arguments.get("dim", -1), ragged=ragged)
        return Role("labels", ragged=ragged)
    pools = {step.base for step in program.steps if "pool" in step.base} | {"mean", "cat"}
    source = maker(program, name, ops.MOVES | pools)
    base = ops.family(source.base) if source else ""
    most = 0 if base in _PROBABILITIES else _HEAD if base in _RECTIFIERS else _MOST_SLICES
    sliced = tuple(n for n, size in enumerate(shape) if isinstance(size, int) and 1 < size <= most)
    axis = _class_axis(shape, last, base)
    return Role("values" if axis is None else "scores", axis, sliced, ragged)


def _measures(program: Program, value: Any, last: Step | None) -> bool:
    """Whether integers are rounded magnitudes, as an image's are, and so need not match."""
    narrow = isinstance(value, Spec) and value.dtype != torch.bool and value.dtype.itemsize <= 2
    return bool(narrow and last and last.reads and is_float(program.values[last.reads[0]]))


def _class_axis(shape: tuple[Any, ...], last: Step | None, source: str) -> int | None:
    if last and last.base in _SOFTMAXES and last.value.shape == shape:
        axis = last.args[1]
    elif (len(shape) == 2 and source in ops.HEAVY) or (len(shape) == 3 and source == "linear"):
        axis = -1
    else:
        return None
    return axis if shape and isinstance(shape[axis], int) and shape[axis] > 1 else None
