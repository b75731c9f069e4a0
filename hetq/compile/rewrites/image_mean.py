"""The mean over an image, for a target that takes it only with its axes kept.

mean(x[n, c, h, w], [2, 3])  ->  reshape(mean(x, [2, 3], keepdim), [n, c])
"""

from hetq.compile.rewrites.form import Form
from hetq.ir.program import Ref

WHAT = "it is written as a mean that keeps its axes, and a reshape"


def rewrite(form: Form) -> Ref | None:
    op = form.op
    if op.op != "aten.mean.dim" or op.kwargs or len(form.spec(op.args[0]).shape) != 4:
        return None
    if len(op.value.shape) != 2 or {axis % 4 for axis in op.args[1]} != {2, 3}:
        return None
    return form.reshaped(form.add("mean.dim", op.args[0], [2, 3], True), op.value.shape)
