"""Attention as two products and a softmax.

    sdpa(q, k, v, mask)  ->  bmm(softmax(bmm(q * scale, kᵀ) + bias), v) * alive

torch's own decomposition expands each operand, and guards the softmax with four passes over the
scores, in case a row is wholly masked. Here the mask becomes a finite bias, so no row gives NaN,
and `alive` zeroes such a row afterwards. Both are as small as the mask.
"""

import math

import torch

from hetq.compile.rewrites.form import Form
from hetq.ir.program import Ref

WHAT = "it is written as two batched products and a softmax"
_LOWEST = torch.finfo(torch.float32).min


def rewrite(form: Form) -> Ref | None:
    given = form.op.arguments
    if form.op.base != "scaled_dot_product_attention" or form.op.value.dtype != torch.float32:
        return None
    query, key, value = form.op.args[:3]
    *outer, length, depth = form.spec(query).shape
    *groups, context, width = form.spec(value).shape
    alike = form.spec(key).shape[:-2] == tuple(groups) and groups[:-1] == outer[:-1]
    if not (alike and isinstance(depth, int) and (groups == outer or given.get("enable_gqa"))):
        return None
    # The heads that share a key stand one under the other, as more rows of one product.
    batch = math.prod(groups)
    rows = length if groups == outer else length * (outer[-1] // groups[-1])
    scale = depth**-0.5 if given.get("scale") is None else given["scale"]

    query = form.reshaped(form.add("mul.Tensor", query, float(scale)), [batch, rows, depth])
    key = form.add("transpose.int", key, -1, -2)
    scores = form.add("bmm.default", query, form.reshaped(key, [batch, depth, context]))
    bias, alive = _mask(form, length, context)
    if bias:
        scores = form.add("add.Tensor", form.reshaped(scores, [*outer, length, context]), bias)
    weights = form.add("softmax.int", scores, -1)
    if bias:
        weights = form.reshaped(weights, [batch, rows, context])
    result = form.add("bmm.default", weights, form.reshaped(value, [batch, context, width]))
    result = form.reshaped(result, [*outer, length, width])
    return form.add("mul.Tensor", result, alive) if alive else result


def _mask(form: Form, length: object, context: object) -> tuple[Ref | None, Ref | None]:
    """What to add to the scores, and what to multiply the result by."""
    mask = form.op.arguments.get("attn_mask")
    if form.op.arguments.get("is_causal"):  # under which each row sees at least its first key
        rows, columns = (form.add("arange.default", form.size(n)) for n in (length, context))
        seen = form.add("ge.Tensor", form.add("unsqueeze.default", rows, 1), columns)
        return _bias(form, seen), None
    if mask is None:
        return None, None
    if form.spec(mask).dtype == torch.bool:
        seen, bias = mask, _bias(form, mask)
    else:
        seen, bias = (
            form.add("gt.Scalar", mask, -math.inf),
            form.add("clamp.default", mask, _LOWEST),
        )
    return bias, _real(form, form.add("any.dim", seen, -1, True))


def _bias(form: Form, seen: Ref) -> Ref:
    return form.add("mul.Tensor", _real(form, form.add("logical_not.default", seen)), _LOWEST)


def _real(form: Form, flags: Ref) -> Ref:
    return form.add("_to_copy.default", flags, dtype=torch.float32)
