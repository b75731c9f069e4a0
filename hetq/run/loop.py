"""Calling a compiled program as its user would: floats in, floats out."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from hetq.graph.model import QParams
from hetq.ir.float_model import FloatModel
from hetq.ir.program import Program, Spec

Run = Callable[[Any], Sequence[Any]]


def on_runtime(model: FloatModel, pte: bytes) -> Run:
    """The linked program as a function from a sample to the outputs that the user sees."""
    from hetq.upstream.runtime import load

    method, specs = load(pte), list(model.inputs.values())
    # Inputs that the model writes to come back first.
    return lambda sample: method(list(map(_laid_out, specs, sample)))[-len(model.outputs) :]


def in_floats(model: FloatModel, run: Run, ends: Mapping[str, QParams]) -> Run:
    """Converts at those of the program's ends that are integers."""
    takes = [ends.get(name) for name in model.inputs]
    gives = [ends.get(getattr(output, "name", "")) for output in model.outputs]
    return lambda sample: list(map(dequantized, run(list(map(quantized, sample, takes))), gives))


def quantized(value: Any, grid: QParams | None) -> Any:
    if grid is None:
        return value
    integers = (value / grid.scales[0]).round() + grid.zero_points[0]
    return integers.clamp(grid.qmin, grid.qmax).to(getattr(torch, grid.dtype))


def dequantized(value: Any, grid: QParams | None) -> Any:
    return value if grid is None else (value.float() - grid.zero_points[0]) * grid.scales[0]


def laid_out(program: Program, inputs: Sequence[Any]) -> list[Any]:
    """With exactly the strides that the runtime expects."""
    return list(map(_laid_out, program.inputs.values(), inputs))


def _laid_out(spec: Any, value: Any) -> Any:
    if not isinstance(spec, Spec):
        return value
    layout = torch.channels_last if spec.channels_last else torch.contiguous_format
    return value.clone(memory_format=layout)
