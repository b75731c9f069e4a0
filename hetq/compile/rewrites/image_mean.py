"""A mean over any axes, for a target that averages only images, and only with their axes kept.

mean(x[n, t, c], 1)  ->  mean(permute(x)[1, n * c, t, 1], [2, 3], keepdim)[n, c]
"""

import math

from hetq.compile.rewrites.form import Form
from hetq.ir.program import Ref

WHAT = "it is written as the mean of an image"


def rewrite(form: Form) -> Ref | None:
    op = form.op
    if op.op != "aten.mean.dim" or op.kwargs or not op.args[1] or not op.value.shape:
        return None
    source, shape = op.args[0], form.spec(op.args[0]).shape
    axes = sorted(axis % len(shape) for axis in op.args[1])
    if (len(shape), axes) != (4, [2, 3]):
        # Along its rows alone, as in a norm, the changes of layout would cost more than they gain.
        if axes == [len(shape) - 1] or not all(isinstance(size, int) for size in shape):
            return None
        order = [*(axis for axis in range(len(shape)) if axis not in axes), *axes]
        source = form.add("permute.default", source, order) if order != sorted(order) else source
        count = math.prod(shape[axis] for axis in axes)
        source = form.reshaped(source, [1, math.prod(op.value.shape), count, 1])
    return form.reshaped(form.add("mean.dim", source, [2, 3], True), op.value.shape)
