"""How numbers, tensors and operators are written in the app."""

import math
import re
from collections.abc import Sequence

from hetq.graph.model import QParams, Tensor
from hetq.results.accuracy import EVIDENCE as EVIDENCE
from hetq.results.accuracy import decibels as decibels
from hetq.results.costs import duration as duration
from hetq.results.wording import count as count


def amount(number: float, unit: str = "") -> str:
    """1234567 as `1.23 M`."""
    power = min(int(math.log10(number * 1.0005)) // 3, 4) if number >= 1 else 0
    return f"{number / 1000**power:.3g} {['', 'k', 'M', 'G', 'T'][power]}{unit}".strip()


def size(nbytes: float) -> str:
    return amount(nbytes, "B")


def percent(share: float) -> str:
    return f"{share:.1%}".replace(".0%", "%")


def op_name(op: str) -> str:
    """`aten.conv2d.default` as `conv2d`."""
    parts = op.split(".")
    return parts[-2] if len(parts) > 2 else parts[-1]


def dtype(name: str) -> str:
    """`float32` as `f32`."""
    return re.sub(r"^(bf|[fiu])(?:loat|nt|int)(?=\d)", r"\1", name)


def shape(dimensions: Sequence[int | str]) -> str:
    return "×".join(map(str, dimensions)) or "scalar"


def tensor(value: Tensor) -> str:
    return f"{shape(value.shape)} {dtype(value.dtype)}"


def qparams(value: QParams) -> str:
    if value.dynamic:
        return f"{value.dtype} · dynamic"
    if value.block:
        return f"{value.dtype} · blocks of {shape(value.block)}"
    if len(value.scales) > 1:
        return f"{value.dtype} · {len(value.scales)} scales"
    return f"{value.dtype} · s {value.scales[0]:.3g} · z {value.zero_points[0]}"
