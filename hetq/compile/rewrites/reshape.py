"""An op that only gives its input another shape, as a reshape that needs no size as an input.

view(x, [1, length, 12, 64])  ->  reshape(x, [1, -1, 12, 64])
squeeze(x[1, 1, 8], 1)        ->  reshape(x, [1, 8])
"""

import math

from hetq.compile.rewrites.form import Form
from hetq.ir.program import Ref, is_float

WHAT = "it is written as a plain reshape"
_RESHAPES = {"view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "select", "expand"}


def rewrite(form: Form) -> Ref | None:
    op = form.op
    if op.base not in _RESHAPES or not is_float(op.value):
        return None
    before, after = form.spec(op.args[0]), op.value
    dynamic = sum(not isinstance(size, int) for size in after.shape)
    if before.dtype != after.dtype or math.prod(before.shape) != math.prod(after.shape):
        return None
    plain = op.base in ("view", "reshape", "flatten", "unflatten") and not dynamic
    return None if plain or dynamic > 1 else form.reshaped(op.args[0], after.shape)
