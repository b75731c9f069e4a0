"""A layer or RMS norm, for a target that rounds each of its steps to 16 bits.

    layer_norm(x)  ->  y * rsqrt(mean(y * y) + eps * r * r) * weight + bias
                       where d = x - mean(x), r = 16 / (amax(|d|) + peak / 100) and y = d * r

One grid cannot hold the squares of both loud and quiet rows, nor one table their roots. So each row
is first scaled to about ±16. That is exact for any r, however coarsely r itself is rounded.
"""

import torch

from hetq.calibrate.statistics import Stats
from hetq.compile.rewrites.form import Form
from hetq.ir.program import Ref

WHAT = "each row is scaled before it is squared, so that 16 bits hold its variance"


def rewrite(form: Form, seen: Stats) -> Ref | None:
    """`seen` is of the norm's input."""
    peak = max(-seen.low, seen.high)
    usual = form.op.base in ("layer_norm", "rms_norm") and form.op.value.dtype == torch.float32
    if not (usual and peak):
        return None
    source, given = form.op.args[0], form.op.arguments
    axes = list(range(-len(given["normalized_shape"]), 0))
    centred, eps = source, given.get("eps")
    if form.op.base == "layer_norm":
        centred = form.add("sub.Tensor", source, form.add("mean.dim", source, axes, True))
    if eps is None:
        eps = 1e-5 if form.op.base == "layer_norm" else torch.finfo(torch.float32).eps
    loudest = form.add("amax.default", form.add("abs.default", centred), axes, True)
    # A reciprocal is a table of 256 straight pieces. The offset skips the first two, which are far
    # from the curve.
    level = form.add("add.Tensor", form.add("mul.Tensor", loudest, 1 / peak), 0.01)
    scale = form.add("mul.Tensor", form.add("reciprocal.default", level), 16 / peak)
    rows = form.add("mul.Tensor", centred, scale)
    # eps itself is finer than the finest grid, and its root is not.
    least = form.add("mul.Tensor", scale, eps**0.5)
    floor = form.add("mul.Tensor", least, least)
    variance = form.add("mean.dim", form.add("mul.Tensor", rows, rows), axes, True)
    root = form.add("rsqrt.default", form.add("add.Tensor", variance, floor))
    result = form.add("mul.Tensor", rows, root)
    for op, operand in (("mul.Tensor", given.get("weight")), ("add.Tensor", given.get("bias"))):
        result = form.add(op, result, operand) if operand else result
    return result
