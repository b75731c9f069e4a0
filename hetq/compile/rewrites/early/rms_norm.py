"""An RMS norm, as the ops that a quantizer can each give a grid.

rms_norm(x, weight)  ->  x * rsqrt(mean(x * x) + eps) * weight
"""

import torch

from hetq.compile.rewrites.form import Form
from hetq.ir.program import Ref

WHAT = "it is written as a mean of squares and a root"


def rewrite(form: Form) -> Ref | None:
    op, given = form.op, form.op.arguments
    if op.base != "rms_norm" or op.value.dtype != torch.float32:
        return None
    source, axes = op.args[0], list(range(-len(given["normalized_shape"]), 0))
    eps = torch.finfo(torch.float32).eps if given.get("eps") is None else given["eps"]
    power = form.add("mean.dim", form.add("mul.Tensor", source, source), axes, True)
    scale = form.add("rsqrt.default", form.add("add.Tensor", power, float(eps)))
    result = form.add("mul.Tensor", source, scale)
    return form.add("mul.Tensor", result, given["weight"]) if given.get("weight") else result
