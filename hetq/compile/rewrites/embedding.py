"""A table that its target leaves in float gets 8-bit rows, each with a scale of its own.

embedding(table, ids)  ->  embedding_byte(codes, scales, ids)
"""

from dataclasses import replace

import torch

from hetq.ir.program import Step, Weight
from hetq.ir.tensors import Contents

WHAT = "its table has 8-bit rows"
_LEAST_BYTES = 64 << 10
_LEAST_DB = 30


def with_8_bit_rows(step: Step, contents: Contents) -> Step | None:
    """None if the table is too small to matter, or has rows that 8 bits would not hold."""
    if step.op != "aten.embedding.default" or not isinstance(held := step.args[0], Weight):
        return None
    table = contents[held.key].detach()
    if table.dtype != torch.float32 or table.nbytes < _LEAST_BYTES:
        return None
    scales = (table.abs().amax(1) / 127).clamp(min=1e-30)
    # Rounding leaves an error of a twelfth of a step squared.
    noise = scales.square().sum() * table.shape[1] / 12
    if not torch.linalg.vector_norm(table).square() >= noise * 10 ** (_LEAST_DB / 10):
        return None
    codes = contents.add((table / scales[:, None]).round_().to(torch.int8), held.name)
    args = codes, contents.add(scales, f"{held.name}.scales"), None, -128, 127, step.args[1]
    op = "quantized_decomposed.embedding_byte.default"
    return replace(step, op=op, args=args, kwargs={}, parameters=())
