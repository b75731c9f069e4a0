"""The parameters of a q/dq step, from its arguments."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from hetq.graph.model import Packed, QParams
from hetq.ir.program import Ref, Step, Weight

Numbers = Callable[[Weight], Iterable[Any]]
"""Gives a weight's elements."""


def qparams_of(step: Step, elements: Numbers) -> QParams:
    given = step.arguments

    def numbers(*names: str) -> Sequence[Any]:
        value = next((given[name] for name in names if name in given), None)
        if isinstance(value, Weight):
            return found if isinstance(found := elements(value), Packed) else tuple(found)
        return () if value is None or isinstance(value, Ref) else (value,)

    dtype = given.get("dtype") or given.get("input_dtype") or given["output_dtype"]
    name, levels = str(dtype).removeprefix("torch."), 256**dtype.itemsize
    lowest = 0 if name.startswith("u") else -levels // 2
    scales = numbers("scale", "scales")
    block = _block(step) if len(scales) > 1 else None
    low, high = given.get("quant_min"), given.get("quant_max")
    return QParams(
        name,
        scales,
        numbers("zero_point", "zero_points") or (0,) * len(scales),
        lowest if low is None else low,
        lowest + levels - 1 if high is None else high,
        given.get("axis", 0 if len(scales) > 1 and not block else None),
        block,
    )


def _block(step: Step) -> tuple[int, ...] | None:
    """None also if each block is a whole slice along the first axis, which is a channel."""
    given = step.arguments
    block = (1, given["group_size"]) if "group_size" in given else given.get("block_size")
    if not block or not all(isinstance(size, int) for size in block):
        return None
    held = step.args[0].spec if isinstance(step.args[0], Weight) else step.value
    return None if held and tuple(block) == (1, *held.shape[1:]) else tuple(block)
