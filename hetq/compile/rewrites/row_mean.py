"""The mean of each row, as in an RMS norm, for a target that averages only images.

mean(x[1, n, 576], -1, keepdim)  ->  bmm(x, full([1, 576, 1], 1 / 576))
"""

import math

import torch

from hetq.compile.rewrites.form import Form
from hetq.ir.program import Ref

WHAT = "it is written as a product with a constant"


def rewrite(form: Form) -> Ref | None:
    op = form.op
    if op.op != "aten.mean.dim" or op.kwargs or op.value.dtype != torch.float32:
        return None
    *outer, width = form.spec(op.args[0]).shape or [None]
    if not outer or list(op.args[1] or ()) not in ([-1], [len(outer)]):
        return None
    if not isinstance(width, int) or not width:
        return None
    share = form.add("full.default", [1, width, 1], 1 / width)
    if len(outer) == 2 and outer[0] == 1 and len(op.value.shape) == 3:
        return form.add("bmm.default", op.args[0], share)
    rows = form.reshaped(op.args[0], [1, math.prod(outer), width])
    return form.reshaped(form.add("bmm.default", rows, share), op.value.shape)
