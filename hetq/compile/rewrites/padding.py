"""An average that counts its padding, from one that does not.

avg_pool2d(x, 3, padding=1)  ->  avg_pool2d(x, 3, padding=1, count_include_pad=False) * share

`share` is the part of each window that lies inside the image, which is a constant.
"""

from hetq.compile.rewrites.form import Form
from hetq.ir.program import Ref
from hetq.trees import leaves

WHAT = "it leaves its padding out, and is then multiplied by a constant"


def rewrite(form: Form) -> Ref | None:
    op, given = form.op, form.op.arguments
    if op.base != "avg_pool2d" or given.get("ceil_mode") or given.get("divisor_override"):
        return None
    image = form.spec(op.args[0])
    counts = any(leaves(given.get("padding", 0))) and given.get("count_include_pad", True)
    if not counts or not all(isinstance(size, int) for size in image.shape[-2:]):
        return None
    window = given["kernel_size"], given.get("stride") or given["kernel_size"], given["padding"]
    shape = [*(1 for _ in image.shape[:-2]), *image.shape[-2:]]
    ones = form.add("full.default", shape, 1.0, dtype=image.dtype)
    inside = form.add("avg_pool2d.default", op.args[0], *window, False, False)
    return form.add("mul.Tensor", inside, form.add("avg_pool2d.default", ones, *window))
