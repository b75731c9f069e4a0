"""Compensated rounding of a prepared region's weights, on the grids that its quantizer chose.

    linear(x, observer(weight))       ->  the weight lies on the observer's grid already
    linear(x, dequantize(codes, ...)) ->  other codes, and other scales

A layer's result depends on its weight, its grid and the samples, and not on the plan.
"""

import math
from collections.abc import Callable, Iterator
from operator import attrgetter
from typing import Any

import torch
import xxhash
from torch import Tensor, fx

from hetq.backends import Backend
from hetq.compile.recovery.grids import Grid, compensated
from hetq.compile.recovery.rows import LayerRows, weight_of
from hetq.ir import ops
from hetq.ir.origin import origins
from hetq.ir.program import Program, Weight
from hetq.ir.tensors import Contents
from hetq.jobs.blobs import raw
from hetq.jobs.job import key_of
from hetq.jobs.worker import checkpoint

WHAT = "its weights are rounded so that their errors cancel on your data"
_LOUDEST = 8
"""Times the median row."""
_Site = tuple[Tensor, Grid, Callable[[Tensor, Grid], None]]
"""A weight as a matrix, its grid, and a function that puts other integers in the graph."""


def compensates(backend: Backend, bits: int) -> bool:
    """Whether a weight of so many bits is to be compensated."""
    chosen = getattr(backend.options, "rounding", None)
    return chosen == "compensated" if chosen else bits <= 4


@torch.no_grad()
def compensate(
    prepared: fx.GraphModule, region: Program, contents: Contents, backend: Backend, rows: LayerRows
) -> Iterator[str]:
    """To be called once the observers are filled. Yields the ops where it helped."""
    weights = {step.origin: weight for step in region.steps if (weight := weight_of(step))}
    moments = _Moments(rows)
    for node, origin in origins(prepared.graph).items():
        layer = origin in weights and ops.family_of(node.target) in ("linear", "conv1d", "conv2d")
        if not layer or not (site := _site(prepared, node.args[1], contents[weights[origin].key])):
            continue
        matrix, grid, put = site
        if not compensates(backend, int((grid.high - grid.low).max()).bit_length()):
            continue
        checkpoint()
        hashes = (xxhash.xxh3_128_hexdigest(raw(t)) for t in (matrix, grid.scales, grid.low))
        key = key_of(rows.key(weights[origin]), *hashes, grid.least)
        if (found := rows.cache.get(key)) is None:
            rows.cache.put(key, found := _better(matrix, grid, moments, weights[origin]))
        if found:
            put(*found)
            yield origin or ""


def _site(prepared: fx.GraphModule, source: Any, original: Tensor) -> _Site | None:
    def held(node: Any) -> Any:
        return attrgetter(node.target)(prepared)

    if source.op == "call_module" and source.args[0].op == "get_attr":
        return _observed(held(source), held(source.args[0]))
    if source.target is not torch.ops.torchao.dequantize_affine.default:
        return None
    codes, scales, zeros = (held(source.args[n]) for n in (0, 2, 3))
    low, high = (end - zeros[:, :1].float() for end in source.args[5:7])

    def put(integers: Tensor, grid: Grid) -> None:
        codes.copy_(integers + zeros[:, :1])
        scales.copy_(grid.scales)

    fits = original.shape == codes.shape and bool((zeros == zeros[:, :1]).all())
    return (original, Grid(scales, low, high, 2**-24, torch.bfloat16), put) if fits else None


def _observed(observer: Any, weight: Tensor) -> _Site | None:
    if observer.dtype.is_floating_point or hasattr(observer, "convert"):
        return None  # no integers, or a form of its own
    scales, zeros = observer.calculate_qparams()
    each = scales.numel() > 1
    if each and (scales.shape != weight.shape[:1] or observer.ch_axis):
        return None
    scale, zero = (t.float().reshape(-1, 1).expand(len(weight), 1) for t in (scales, zeros))

    def put(integers: Tensor, grid: Grid) -> None:
        weight.copy_(grid.values(integers).view_as(weight))
        chosen = grid.scales.flatten().to(scales) if each else scales
        observer.calculate_qparams = lambda: (chosen, zeros)

    least = float(observer.eps) if each else None
    grid = Grid(scale.clone(), observer.quant_min - zero, observer.quant_max - zero, least)
    return weight.flatten(1), grid, put


class _Moments:
    """Keeps the last, as neighbouring layers often read the same tensor."""

    def __init__(self, rows: LayerRows) -> None:
        self._rows, self._last = rows, dict[object, tuple[Tensor, Tensor]]()

    def __call__(self, weight: Weight, width: int) -> tuple[Tensor, Tensor]:
        """For each group of `width` inputs: its second moments, and its held-out rows."""
        if (key := (self._rows.key(weight), width)) not in self._last:
            seen, unseen = (
                _tamed(rows.float()).unflatten(1, (-1, width)).transpose(0, 1)
                for rows in self._rows[weight]
            )
            moments = seen.mT @ seen / seen.shape[1]
            power = moments.diagonal(dim1=1, dim2=2)
            variance = (power - seen.mean(1).square()).clamp(min=0)
            # The fewer the rows, the less their correlations are to be trusted.
            doubt = min(math.sqrt(width / seen.shape[1]) / 2, 2)
            power += doubt * (variance + variance.median(1, True).values) + 1e-4 * power + 1e-20
            self._last = {key: (moments, unseen)}
        return self._last[key]


def _tamed(rows: Tensor) -> Tensor:
    """A language model's first token is hundreds of times the rest, and would count for all."""
    norms = torch.linalg.vector_norm(rows, dim=1, keepdim=True)
    return rows * (_LOUDEST * norms[norms > 0].median() / norms).nan_to_num(1).clamp(max=1)


def _better(matrix: Tensor, grid: Grid, moments: _Moments, weight: Weight) -> tuple[Any, ...]:
    """Integers and their grid, or nothing if the nearest ones do as well on unseen samples."""
    seen, unseen = moments(weight, matrix.shape[1])
    try:
        codes, fitted = compensated(matrix, grid, seen)
    except torch.linalg.LinAlgError:  # the inputs are not finite
        return ()

    def noise(values: Tensor) -> Tensor:
        return torch.linalg.vector_norm(unseen @ (values - matrix).unflatten(0, (len(seen), -1)).mT)

    helps = noise(fitted.values(codes)) < noise(grid.values(grid.nearest(matrix)))
    return (codes.to(torch.int16 if codes.abs().max() > 127 else torch.int8), fitted) * bool(helps)
