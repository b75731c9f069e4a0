"""An average over large tiles, for a target that takes only short strides.

avg_pool2d(x, 12)  ->  avg_pool2d(avg_pool2d(avg_pool2d(x, 3), 2), 2)
"""

from collections.abc import Iterator
from itertools import zip_longest

from hetq.compile.rewrites.form import Form
from hetq.ir.program import Ref
from hetq.trees import leaves

WHAT = "it is written as several pools with small windows"
_LONGEST_STRIDE = 3


def rewrite(form: Form) -> Ref | None:
    op, given = form.op, form.op.arguments
    if op.base != "avg_pool2d" or given.get("ceil_mode") or given.get("divisor_override"):
        return None
    source, kernel = op.args[0], given["kernel_size"]
    kernel, stride = ((list(leaves(n)) * 2)[:2] for n in (kernel, given.get("stride") or kernel))
    if any(leaves(given.get("padding", 0))) or kernel != stride or max(stride) <= _LONGEST_STRIDE:
        return None
    for window in zip_longest(*map(_factors, kernel), fillvalue=1):
        source = form.add("avg_pool2d.default", source, list(window), list(window))
    return source


def _factors(size: int) -> Iterator[int]:
    for factor in range(_LONGEST_STRIDE, 1, -1):
        while size % factor == 0:
            yield factor
            size //= factor
    yield from [size] if size > 1 else []
