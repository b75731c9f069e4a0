"""What each linear layer and convolution multiplies its weights by, on the user's samples.

The values are the float model's, so they hold for every plan. They are taken for all layers in one
run, and kept on disk.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from hetq.calibrate.samples import Samples
from hetq.ir.program import Ref, Step, Weight
from hetq.ir.stored import StoredModel, float_values
from hetq.jobs.cache import Cache, cache_folder
from hetq.jobs.job import key_of

_MOST_ROWS = 8192
_MOST_VALUES = 768 << 20
"""Of all layers together, at two bytes each."""
_HELD_OUT = 8
"""One sample in so many, from the end, only judges."""


@dataclass(frozen=True)
class _Reading:
    """How a layer reads a tensor: by its last axis, or with a `window` in patches."""

    tensor: str
    width: int
    window: tuple[tuple[int, ...], ...] = ()
    """The kernel's size, dilation, padding and stride."""

    def rows(self, value: Tensor) -> Tensor:
        if not self.window:
            return value.reshape(-1, self.width)
        if len(self.window[0]) == 1:
            value = value.unsqueeze(-2)
        window = ((flat, *part)[-2:] for flat, part in zip((1, 1, 0, 1), self.window, strict=True))
        return F.unfold(value, *window).mT.reshape(-1, self.width)


def weight_of(step: Step) -> Weight | None:
    """If the step is a layer whose rounding can be compensated."""
    if step.base not in ("linear", "addmm", "conv1d", "conv2d"):
        return None
    source, weight = step.args[1:3] if step.base == "addmm" else step.args[:2]
    fits = isinstance(source, Ref) and isinstance(weight, Weight) and len(weight.spec.shape) > 1
    return weight if fits else None


def _reading(step: Step, weight: Weight) -> _Reading:
    shape: Any = weight.spec.shape
    if step.base == "addmm":
        return _Reading(step.args[1].name, shape[0])
    if not (kernel := shape[2:]):
        return _Reading(step.args[0].name, shape[1])
    given = step.arguments

    def each_axis(name: str, default: int) -> tuple[int, ...]:
        return (tuple(given.get(name) or [default]) * 2)[: len(kernel)]

    dilation = each_axis("dilation", 1)
    if isinstance(named := given.get("padding"), str):
        reach = (gap * (size - 1) for gap, size in zip(dilation, kernel, strict=True))
        padding = tuple(-(-each // 2) * (named == "same") for each in reach)
    else:
        padding = each_axis("padding", 0)
    width = math.prod(shape[1:]) * given.get("groups", 1)
    return _Reading(step.args[0].name, width, (kernel, dilation, padding, each_axis("stride", 1)))


class LayerRows:
    """By a weight's key, so all uses of one weight are rounded alike, and it is stored once."""

    def __init__(self, stored: StoredModel, samples: Samples) -> None:
        self._stored, self._samples = stored, samples
        self.cache = Cache(cache_folder() / "layers", memory_bytes=0)
        self._taken: Mapping[tuple[_Reading, ...], tuple[Tensor, Tensor]] = {}

    @cached_property
    def _readings(self) -> Mapping[str, tuple[_Reading, ...]]:
        found = defaultdict(list)
        for step in self._stored.model.program.steps:
            if weight := weight_of(step):
                found[weight.key].append(_reading(step, weight))
        return {
            key: tuple(dict.fromkeys(use for use in uses if use.width == uses[0].width))
            for key, uses in found.items()
        }

    def key(self, weight: Weight) -> str:
        """Equal for layers that read the same rows."""
        return self._key(self._readings[weight.key])

    def __getitem__(self, weight: Weight) -> tuple[Tensor, Tensor]:
        """Those to fit on, and those of other samples to judge by."""
        readings = self._readings[weight.key]
        if not self._taken:
            if known := self.cache.get(self._key(readings)):
                return known
            self._taken = self._take(list(dict.fromkeys(self._readings.values())))
            for each, rows in self._taken.items():
                self.cache.put(self._key(each), rows)
        return self._taken[readings]

    def _key(self, readings: tuple[_Reading, ...]) -> str:
        return key_of(self._stored, self._samples, readings)

    def _take(self, layers: Sequence[tuple[_Reading, ...]]) -> dict[Any, tuple[Tensor, Tensor]]:
        stored, count = self._stored, self._samples.count
        most = min(_MOST_ROWS, _MOST_VALUES // sum(uses[0].width for uses in layers))
        names = list(dict.fromkeys(use.tensor for uses in layers for use in uses))
        calls = (self._samples[position] for position in range(count))
        random, taken = torch.Generator().manual_seed(0), defaultdict(list)
        for values in float_values(stored.model, stored.contents(), names, calls):
            by_name = dict(zip(names, values, strict=True))
            for uses in layers:
                rows = torch.cat([use.rows(by_name[use.tensor]) for use in uses])
                if len(rows) > (share := -(-most // count)):
                    rows = rows[torch.randperm(len(rows), generator=random)[:share]]
                taken[uses].append(rows.bfloat16())
        cut = count - max(1, count // _HELD_OUT)
        return {
            uses: (torch.cat((parts := taken.pop(uses))[:cut]), torch.cat(parts[cut:]))
            for uses in layers
        }
