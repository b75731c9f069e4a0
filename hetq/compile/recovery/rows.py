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
from hetq.ir.program import Step, Weight, layer_weight
from hetq.ir.stored import StoredModel, float_values
from hetq.jobs.cache import Cache, cache_folder
from hetq.jobs.job import key_of

_MOST_ROWS = 8192
_MOST_VALUES = 768 << 20
"""Of all layers together, at two bytes each."""
_HELD_OUT = 16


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


def _reading(step: Step, weight: Weight) -> _Reading:
    shape: Any = weight.spec.shape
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
            if weight := layer_weight(step):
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
        random, taken = torch.Generator().manual_seed(0), defaultdict(list)
        for method in stored.model.each.values():
            own = {uses: [u for u in uses if u.tensor in method.program.values] for uses in layers}
            names = list(dict.fromkeys(use.tensor for uses in own.values() for use in uses))
            calls = (self._samples[position] for position in range(count))
            for values in (
                float_values(stored.model, stored.contents(), names, calls) if names else ()
            ):
                by_name = dict(zip(names, values, strict=True))
                for uses in filter(own.get, layers):
                    rows = torch.cat([use.rows(by_name[use.tensor]) for use in own[uses]])
                    if len(rows) > (share := -(-most // count)):
                        rows = rows[torch.randperm(len(rows), generator=random)[:share]]
                    taken[uses].append(rows.bfloat16())
        return {uses: _divided(taken.pop(uses, []), uses[0].width) for uses in layers}


def _divided(calls: list[Tensor], width: int) -> tuple[Tensor, Tensor]:
    """The last calls only judge. They have at least a sixteenth of the rows, if others are left."""
    cut, total = len(calls), sum(map(len, calls))
    while cut > 1 and _HELD_OUT * sum(map(len, calls[cut:])) < total:
        cut -= 1
    none = torch.empty(0, width, dtype=torch.bfloat16)
    return torch.cat([none, *calls[:cut]]), torch.cat([none, *calls[cut:]])
