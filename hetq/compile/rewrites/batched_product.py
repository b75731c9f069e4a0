"""A product of stacks of matrices, without the `expand`s that torch puts around it.

matmul(a[2, 4, 8, 16], b[2, 4, 16, 8])  ->  bmm(a[8, 8, 16], b[8, 16, 8])[2, 4, 8, 8]
"""

import math

from hetq.compile.rewrites.form import Form
from hetq.ir.program import Ref

WHAT = "it is written as one batched product"


def rewrite(form: Form) -> Ref | None:
    if form.op.base != "matmul":
        return None
    left, right = (form.spec(operand).shape for operand in form.op.args)
    if len(left) < 3 or left[:-2] != right[:-2]:
        return None
    stacks = (
        form.reshaped(operand, [math.prod(shape[:-2]), *shape[-2:]])
        for operand, shape in zip(form.op.args, (left, right), strict=True)
    )
    return form.reshaped(form.add("bmm.default", *stacks), form.op.value.shape)
