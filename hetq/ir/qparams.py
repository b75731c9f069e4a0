"""The parameters of a q/dq step, from its arguments."""

from collections.abc import Callable, Iterable
from typing import Any

from hetq.graph.model import QParams
from hetq.ir.program import Ref, Step, Weight

Numbers = Callable[[Weight], Iterable[Any]]
"""Gives a weight's elements."""


def qparams_of(step: Step, elements: Numbers) -> QParams:
    given = step.arguments

    def numbers(*names: str) -> tuple[Any, ...]:
        value = next((given[name] for name in names if name in given), None)
        if isinstance(value, Weight):
            return tuple(elements(value))
        return () if value is None or isinstance(value, Ref) else (value,)

    dtype = given.get("dtype") or given.get("input_dtype") or given["output_dtype"]
    name, levels = str(dtype).removeprefix("torch."), 256**dtype.itemsize
    lowest = 0 if name.startswith("u") else -levels // 2
    scales = numbers("scale", "scales")
    return QParams(
        name,
        scales,
        numbers("zero_point", "zero_points") or (0,) * len(scales),
        given.get("quant_min", lowest),
        given.get("quant_max", lowest + levels - 1),
        given.get("axis", 0 if len(scales) > 1 else None),
    )
