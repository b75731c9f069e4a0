"""A table that its target leaves in float gets 8-bit rows, or 4-bit ones by choice.

embedding(table, ids)  ->  embedding_byte(codes, scales, ids)
embedding(table, ids)  ->  embedding_4bit(pairs_of_codes, scales_of_groups, ids)
"""

from collections.abc import Collection
from dataclasses import replace

import torch
from torch import Tensor

from hetq.backends import Backend
from hetq.compile.recovery.grids import Grid
from hetq.ir.program import Program, Step, Weight
from hetq.ir.tensors import Contents

_LEAST_BYTES = 64 << 10
_LEAST_DB = 30
_GROUP = 32
_LEAST_SCALE = 2**-12
"""That of ExecuTorch's quantizers. With it, a tied table has the very bytes of an 8-bit head."""


def with_integer_tables(
    region: Program, contents: Contents, backend: Backend, tied: Collection[str]
) -> tuple[Program, dict[str, str]]:
    """With what each op became. `tied` has the keys of the weights that linear layers read."""
    numerics, became = backend.numerics, {}

    def smaller(step: Step) -> Step:
        if step.op != "aten.embedding.default" or not isinstance(held := step.args[0], Weight):
            return step
        table = contents[held.key].detach()
        if table.dtype != torch.float32 or table.nbytes < _LEAST_BYTES:
            return step
        if numerics.embedding_bits == 4 and table.shape[1] % _GROUP == 0:
            bits, op, kwargs = 4, "embedding_4bit.dtype", {"dtype": torch.float32}
            rows = _in_4_bits(table)
        else:
            bits, op, kwargs = 8, "embedding_byte.default", {}
            rows = _in_8_bits(table, _LEAST_SCALE if held.key in tied else 1e-30)
        if not rows:
            return step
        became[step.origin or ""] = f"its table has {bits}-bit rows"
        codes, scales = map(contents.add, rows, (held.name, f"{held.name}.scales"))
        args = codes, scales, None, -(2 ** (bits - 1)), 2 ** (bits - 1) - 1, step.args[1]
        op = f"quantized_decomposed.{op}"
        return replace(step, op=op, args=args, kwargs=kwargs, parameters=())

    if not (backend.on_cpu and backend.takes_float and (numerics.weight_bits or 32) <= 8):
        return region, {}
    return replace(region, steps=tuple(map(smaller, region.steps))), became


def _in_8_bits(table: Tensor, least_scale: float) -> tuple[Tensor, Tensor] | None:
    """None if they would not hold the table."""
    scales = (torch.linalg.vector_norm(table, torch.inf, 1) / 127).clamp(min=least_scale)
    # Rounding leaves an error of a twelfth of a step squared.
    noise = scales.square().sum() * table.shape[1] / 12
    if not torch.linalg.vector_norm(table).square() >= noise * 10 ** (_LEAST_DB / 10):
        return None
    return (table * (1 / scales[:, None])).round_().to(torch.int8), scales


def _in_4_bits(table: Tensor) -> tuple[Tensor, Tensor] | None:
    """None if a scale would not fit in 16 bits."""
    scales = table.unflatten(1, (-1, _GROUP)).abs().amax(-1) / 7.5
    if not scales.max() < 2**15:
        return None
    low, high = (torch.full((len(table), 1), end) for end in (-8.0, 7.0))
    grid = Grid(scales, low, high, 2**-24, torch.float16).fitted(table, torch.ones(1))
    codes = grid.nearest(table).add_(8).to(torch.uint8)
    return codes[:, ::2] << 4 | codes[:, 1::2], grid.scales.half()
