"""Statistics of the float model's tensors. They hold for every plan, so they are taken once."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from hetq.calibrate.margins import DRIFT, MARGIN, margins, rankings
from hetq.calibrate.outputs import CHUNK, chunks, worth_keeping
from hetq.calibrate.samples import Samples
from hetq.calibrate.waypoints import folded, waypoints
from hetq.ir import ops
from hetq.ir.interpret import Watcher
from hetq.ir.language import DECODE
from hetq.ir.methods import twin_of
from hetq.ir.program import Program, Step, is_float, layer_weight
from hetq.ir.stored import Calls, StoredModel
from hetq.jobs.blobs import Parcel
from hetq.jobs.job import Job
from hetq.results.result import Histogram

BINS = 2048
_TEXTS = 2
HUGE = 1e15
"""Beyond this, a value is left out of a histogram, whose float32 arithmetic would overflow."""

Fingerprint = tuple[int, float, float, float]


def fingerprint(tensor: torch.Tensor) -> Fingerprint:
    """Enough to recognise a tensor that a quantizer has computed in another way."""
    low, high = torch.aminmax(tensor := tensor.float())
    return tensor.numel(), low.item(), high.item(), torch.linalg.vector_norm(tensor).item()


@dataclass(frozen=True)
class Stats:
    """Counts in `BINS` equal bins from `low` to `high`."""

    low: float
    high: float
    counts: np.ndarray
    unbounded: bool = False
    """Whether there were values that no histogram can hold: huge, infinite or NaN."""
    first: Fingerprint | None = None
    """Of the tensor on the first sample."""
    quietest: float = math.inf
    """The least that its largest magnitude was in any call, other than zero."""
    channels: np.ndarray | None = None
    """The least and the greatest in each channel, if a layer reads or makes it."""

    @staticmethod
    def of(tensor: torch.Tensor, earlier: "Stats | None" = None) -> "Stats":
        values = tensor.detach().float()
        low, high = (bound.item() for bound in torch.aminmax(values))
        if unbounded := not -HUGE < low <= high < HUGE:
            values = values[values.abs() < HUGE]
            low, high = map(float, torch.aminmax(values)) if values.numel() else (0.0, 0.0)
        quietest = max(-low, high) or math.inf
        if earlier:
            low, high = min(low, earlier.low), max(high, earlier.high)
        counts = torch.histc(values, BINS, low, high).double().numpy()
        first = None if earlier else fingerprint(tensor)
        stats = Stats(low, high, counts, unbounded, first, quietest)
        return earlier.merge(stats) if earlier else stats

    def merge(self, other: "Stats") -> "Stats":
        low, high = min(self.low, other.low), max(self.high, other.high)
        counts = self._rebinned(low, high) + other._rebinned(low, high)
        unbounded, quietest = self.unbounded or other.unbounded, min(self.quietest, other.quietest)
        channels = _spanning(self.channels, other.channels)
        return Stats(low, high, counts, unbounded, self.first, quietest, channels)

    def _rebinned(self, low: float, high: float) -> np.ndarray:
        if (low, high) == (self.low, self.high):
            return self.counts
        if self.low == self.high:
            return np.histogram([self.low], BINS, (low, high))[0] * self.counts.sum()
        below = np.concatenate([[0], self.counts.cumsum()])
        edges = np.linspace(self.low, self.high, BINS + 1)
        return np.diff(np.interp(np.linspace(low, high, BINS + 1), edges, below))

    @property
    def centres(self) -> np.ndarray:
        return self.low + (np.arange(BINS) + 0.5) * (self.high - self.low) / BINS

    @property
    def step(self) -> float:
        """Of the 8-bit grid that covers it, and zero."""
        return (max(self.high, 0) - min(self.low, 0)) / 255

    @property
    def swing(self) -> float:
        """How many times larger it was in its loudest call than in its quietest."""
        return max(-self.low, self.high) / self.quietest

    def share(self, weigh: Callable[[np.ndarray], np.ndarray]) -> float:
        """The mean over its values of a function of them."""
        return float(weigh(self.centres) @ self.counts / max(self.counts.sum(), 1))

    @property
    def rms(self) -> float:
        return math.sqrt(self.share(np.square))

    @property
    def spread(self) -> float:
        """The range over the median magnitude: about 13 for a normal distribution."""
        magnitudes = np.abs(self.centres)
        order = magnitudes.argsort()
        median = magnitudes[order][self.counts[order].cumsum().searchsorted(self.counts.sum() / 2)]
        return (self.high - self.low) / max(median, (self.high - self.low) / BINS, 1e-30)

    def histogram(self, bins: int = 128) -> Histogram:
        return Histogram(self.low, self.high, tuple(self.counts.reshape(bins, -1).sum(1).tolist()))


def _spanning(one: np.ndarray | None, other: np.ndarray | None) -> np.ndarray | None:
    if one is None or other is None:
        return other if one is None else one
    if one.shape != other.shape:  # two tensors that share an observer
        return None
    return np.stack([np.minimum(one[0], other[0]), np.maximum(one[1], other[1])])


@dataclass(frozen=True)
class Calibrate(Job):
    """Of some of the samples: statistics, what `FloatOutputs` would give, and waypoints."""

    stored: StoredModel
    samples: Samples
    positions: tuple[int, ...]

    @staticmethod
    def jobs(stored: StoredModel, samples: Samples) -> list["Calibrate"]:
        model = stored.model
        shares = chunks(model, samples.order, _TEXTS if model.language else CHUNK)
        return [Calibrate(stored, samples, some) for some in shares]

    def __call__(self) -> tuple[dict[str, Stats], Parcel | None, Parcel | None]:
        model = self.stored.model
        program, stats = model.program, dict[str, Stats]()
        same = _same_values(program)
        wanted = {name for name, value in program.values.items() if is_float(value)} - set(same)
        wanted -= {step.name for step in program.steps if _folds_away(program, step)}

        wanted |= {step.reads[0] for step in program.steps if step.base == "cond"}

        ranked = rankings(model)
        axes, channels = _channel_axes(program), dict[str, Any]()

        marks, passed = waypoints(model, len(self.samples.order)), list[dict[str, Any]]()

        def keep(name: str, value: Any) -> None:
            if (value := torch.as_tensor(value)).numel():
                stats[name] = Stats.of(value, stats.get(name))

        def observe(name: str, value: Any) -> None:
            if name in wanted:
                keep(name, value)
            if name in axes and value.numel():
                others = [n for n in range(-value.dim(), 0) if n != axes[name]]
                rows = value[None].float()
                ends = torch.stack([rows.amin([0, *others]), rows.amax([0, *others])])
                channels[name] = _spanning(channels.get(name), ends.numpy())
            if name in marks:
                passed[-1][name] = folded(value)
            if name in ranked:
                keep(name + MARGIN, margins(value, ranked[name]))

        watcher = Watcher(self.stored.contents(), lambda step, value: observe(step.name, value))
        calls = Calls(model, program, watcher)
        outputs, keeps = [], worth_keeping(model, self.samples)
        for position in self.positions:
            sample = self.samples[position]
            passed.append({})
            before = calls.inputs(sample)
            for name, value in before.items():
                observe(name, value)
            given = calls(sample)
            outputs += [given] if keeps else []
            for name, value in calls.inputs(sample).items():
                if name in model.state and name in wanted:
                    keep(name + DRIFT, (value - before[name]).abs().amax())
        if model.language:  # whose few calls of decode say little of the ranges that it will meet
            for name in stats.keys() & getattr(model.methods.get(DECODE), "steps", {}).keys():
                stats[name] = stats[name].merge(stats.get(twin_of(name), stats[name]))
        stats = {name: replace(s, counts=s.counts.astype(np.float32)) for name, s in stats.items()}
        stats |= {name: stats[source] for name, source in same.items() if source in stats}
        stats = {name: replace(s, channels=channels.get(name)) for name, s in stats.items()}
        return stats, Parcel.of(outputs) if keeps else None, Parcel.of(passed) if marks else None


def combine(earlier: Mapping[str, Stats], later: Mapping[str, Stats]) -> dict[str, Stats]:
    both = {name: earlier[name].merge(later[name]) for name in earlier if name in later}
    return {**earlier, **later, **both}


def _channel_axes(program: Program) -> dict[str, int]:
    """For the tensors at the ends of layers, where all of those agree on it."""
    found = defaultdict(set)
    for step in program.steps:
        if (weight := layer_weight(step)) and not _folds_away(program, step):
            for name in (step.name, step.args[0].name):
                found[name].add(1 - len(weight.spec.shape))
    return {name: axes.pop() for name, axes in found.items() if len(axes) == 1}


def _same_values(program: Program) -> dict[str, str]:
    """For each tensor that only rearranges another, the first of the chain."""
    same: dict[str, str] = {}
    for step in program.steps:
        if ops.family(step.base) in ops.REORDERS and step.reads and is_float(step.value):
            source = step.reads[0]
            if getattr(step.args[0], "name", None) == source and is_float(program.values[source]):
                same[step.name] = same.get(source, source)
    return same


def _folds_away(program: Program, step: Step) -> bool:
    """A convolution before a batch norm is observed only when the two are cut apart."""
    users = program.users[step.name]
    return step.base in ops.CONVOLUTIONS and len(users) == 1 and users[0].base in ops.BATCH_NORMS
