"""A pool along one axis, as a pool of an image that has one row.

max_pool1d(x[n, c, t], 4)  ->  max_pool2d(x[n, c, 1, t], [1, 4])[n, c, t / 4]
"""

from hetq.compile.rewrites.form import Form
from hetq.ir.program import Ref
from hetq.trees import leaves

WHAT = "it is written as a pool of an image with one row"
_ACROSS = {"kernel_size": 1, "stride": 1, "padding": 0, "dilation": 1, "output_size": 1}


def rewrite(form: Form) -> Ref | None:
    op = form.op
    if op.base not in ("max_pool1d", "avg_pool1d", "adaptive_avg_pool1d"):
        return None
    *outer, length = form.spec(op.args[0]).shape
    given = op.arguments | {"self": form.reshaped(op.args[0], [*outer, 1, length])}
    if "kernel_size" in given:
        given["stride"] = given.get("stride") or given["kernel_size"]
    given |= {name: [_ACROSS[name], *leaves(given[name])] for name in _ACROSS if name in given}
    # Quantizers read a pool's arguments by position, and none before the last given is left out.
    args = (given[name] for name in op.parameters if name in given)
    return form.reshaped(form.add(f"{op.base[:-2]}2d.default", *args), op.value.shape)
