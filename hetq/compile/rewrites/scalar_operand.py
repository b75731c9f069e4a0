"""A whole number beside a float tensor is cast at run time, so it is written as a float.

sub(x, 2)  ->  sub(x, 2.0)
"""

from hetq.compile.rewrites.form import Form
from hetq.ir.program import Ref, is_float

WHAT = "its number is written as a float"


def rewrite(form: Form) -> Ref | None:
    op = form.op
    if op.base not in ("add", "sub", "mul", "div") or len(op.args) != 2 or op.kwargs:
        return None
    tensor, number = op.args
    if not (isinstance(tensor, Ref) and is_float(form.value(tensor))):
        return None
    odd = isinstance(number, int) or (isinstance(number, float) and op.op.endswith(".Scalar"))
    return form.add(f"{op.base}.Tensor", tensor, float(number)) if odd else None
