"""An op that quantizers know only under another name.

relu6(x)         ->  hardtanh(x, 0, 6)
clamp_min(x, a)  ->  clamp(x, a)
expand_as(x, y)  ->  expand(x, y.shape)
"""

from hetq.compile.rewrites.form import Form
from hetq.ir.program import Ref

WHAT = "it is written as the op that its target's quantizer knows"


def rewrite(form: Form) -> Ref | None:
    op = form.op
    if op.op == "aten.relu6.default":
        return form.add("hardtanh.default", op.args[0], 0.0, 6.0)
    if op.op == "aten.clamp_min.default":
        return form.add("clamp.default", *op.args)
    if op.op == "aten.clamp_max.default":
        return form.add("clamp.default", op.args[0], None, op.args[1])
    if op.base == "expand_as" and all(isinstance(size, int) for size in op.value.shape):
        return form.add("expand.default", op.args[0], list(op.value.shape))
    return None
