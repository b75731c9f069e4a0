"""torchao's affine q/dq ops have no kernels, so on a CPU they become ops that have.

    embedding(dequantize_affine(table), ids)  ->  embedding_4bit(table, ids), or embedding_byte
    linear(x, dequantize_affine(weight))      ->  linear(x, reshape(dequantize_per_channel(blocks)))
    dequantize_affine(quantize_affine(x))     ->  dequantize_per_token(quantize_per_token(x))

The integers and the scales of weights do not change.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch

from hetq.backends import Backend
from hetq.ir import ops
from hetq.ir.float_model import FloatModel
from hetq.ir.program import Program, Ref, Spec, Step
from hetq.ir.tensors import Contents


def with_kernels(
    region: Program, model: FloatModel, contents: Contents, backend: Backend
) -> Program:
    """A layer that quantizes its input too is left to a partitioner, which looks for that form."""
    if not backend.on_cpu:
        return region
    changed: dict[str, Sequence[Step]] = {}
    for step in region.steps:
        if step.base != "dequantize_affine" or model.units.get(step.name) not in model.quantized:
            continue
        unit = model.steps[model.units[step.name]]
        if backend.partitioner() and any(each.base in ops.QUANTIZE for each in unit):
            continue
        if step.value.dtype != torch.float32:
            continue
        if step.reads:
            changed |= {new.name: [new] for new in _by_token(region, step)}
        elif _is_in_bytes(step):
            users = region.users[step.name]
            changed |= {u.name: [_table(step, u, contents)] for u in users if _looks_up(step, u)}
            changed[step.name] = _by_channel(step, contents)
    if not changed:
        return region
    steps = (new for step in region.steps for new in changed.get(step.name, [step]))
    return replace(region, steps=tuple(steps)).returning(region.outputs)


def _as(step: Step, op: str, *args: Any, **changes: Any) -> Step:
    return replace(step, op=op, args=args, kwargs={}, parameters=(), **changes)


def _is_in_bytes(step: Step) -> bool:
    """Whether a weight's integers and zero points are. Some algorithms give real zero points."""
    codes, _, _, zeros = step.args[:4]
    return bool(zeros) and codes.spec.dtype == zeros.spec.dtype == torch.int8


def _looks_up(step: Step, user: Step) -> bool:
    return user.op == "aten.embedding.default" and step.args[1][0] == 1


def _table(step: Step, lookup: Step, contents: Contents) -> Step:
    codes, _, scales, zeros = step.args[:4]
    assert step.qparams
    rows, width = codes.spec.shape
    scales, zeros = (
        contents.add(contents[each.key].detach().reshape(rows, -1).float(), each.name)
        for each in (scales, zeros)
    )
    grid, kind = (scales, zeros if contents[zeros.key].any() else None), "byte"
    limits = step.qparams.qmin, step.qparams.qmax
    if limits == (-8, 7) and width % 2 == 0:
        nibbles = (contents[codes.key].detach() + 8).to(torch.uint8)
        codes, kind = contents.add(nibbles[:, ::2] << 4 | nibbles[:, 1::2], codes.name), "4bit"
    op = f"quantized_decomposed.embedding_{kind}.default"
    return _as(lookup, op, codes, *grid, *limits, lookup.args[1])


def _by_channel(step: Step, contents: Contents) -> list[Step]:
    """Each block becomes a row, and so a channel, and then goes back to its place."""
    codes, block, scales, zeros = step.args[:4]
    assert step.qparams
    shape = list(codes.spec.shape)
    # Each axis is split in two: which block, and where in it.
    split = [n for size, side in zip(shape, block, strict=True) for n in (size // side, side)]
    order = [*range(0, len(split), 2), *range(1, len(split), 2)]
    gathered = contents[codes.key].detach().reshape(split).permute(order)
    rows = gathered.reshape(-1, math.prod(block))
    steps: list[Step] = []

    def then(op: str, size: Sequence[int], *args: Any) -> Ref:
        name, value = f"{step.name}_{len(steps)}_blocks", Spec(torch.float32, tuple(size))
        steps.append(_as(step, op, *args, name=name, value=value, qparams=None))
        return Ref(name)

    real = then(
        "quantized_decomposed.dequantize_per_channel.default",
        rows.shape,
        contents.add(rows, codes.name),
        contents.add(contents[scales.key].detach().flatten().float(), scales.name),
        contents.add(contents[zeros.key].detach().flatten().long(), zeros.name),
        *(0, step.qparams.qmin, step.qparams.qmax, torch.int8),
    )
    if not gathered.is_contiguous():
        real = then("aten.reshape.default", gathered.shape, real, list(gathered.shape))
        real = then("aten.permute.default", split, real, [*map(order.index, range(len(order)))])
    return [*steps, _as(step, "aten.reshape.default", real, shape, qparams=None)]


def _by_token(region: Program, step: Step) -> Iterator[Step]:
    """Nothing, unless the grid is the asymmetric one of 8 bits, chosen for each row."""
    quantize, scale, zero = (region.by_name.get(name) for name in (*step.reads, "", "")[:3])
    choice = scale and scale.reads and region.by_name.get(scale.reads[0])
    if not (quantize and scale and zero and choice and choice.base == "choose_qparams_affine"):
        return
    *rows, width = step.value.shape
    if choice.args[1:6] != ("ASYMMETRIC", [1] * len(rows) + [width], torch.int8, -128, 127):
        return
    specs = Spec(torch.float64, (*rows, 1)), Spec(torch.int64, (*rows, 1))
    grid = Ref(scale.name), Ref(zero.name), -128, 127, torch.int8
    op = "quantized_decomposed.{}.default".format
    source = choice.args[0]
    yield _as(choice, op("choose_qparams_per_token_asymmetric"), source, torch.int8, value=specs)
    yield from (replace(scale, value=specs[0]), replace(zero, value=specs[1]))
    yield _as(quantize, op("quantize_per_token"), source, *grid)
    yield _as(step, op("dequantize_per_token"), Ref(quantize.name), *grid, torch.float32)
