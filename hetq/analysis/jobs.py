"""The jobs that link a program and run it. They import ExecuTorch only once in a worker."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import zip_longest
from typing import Any

import torch

from hetq.accuracy import Accuracy, Evidence
from hetq.analysis.sqnr import Divergence, Power
from hetq.backends.registry import Adapter
from hetq.graph.model import QParams
from hetq.ir.interpret import Interpreter
from hetq.ir.program import Program
from hetq.ir.tensors import Contents
from hetq.lowering.snapshot import Calls, Snapshot, Stash, float_values

CHECKED_SAMPLES = 2
"""On how many samples each delegate is compared with its simulation."""


@dataclass(frozen=True)
class Linked:
    """A program with all that it refers to."""

    snapshot: Snapshot
    program: Program
    extra: tuple[bytes, ...]
    adapters: Mapping[str, Adapter]
    """By the name of the step that calls a delegate."""

    def contents(self) -> Contents:
        return self.snapshot.with_added(self.extra)


@dataclass(frozen=True)
class Tally:
    outputs: tuple[Power, ...] = ()
    rows: int = 0
    agreeing: int = 0
    right: int = 0
    float_right: int = 0
    miscompiled: Mapping[str, Divergence] = field(default_factory=dict)
    error: str | None = None
    """Why the program could not be emitted, loaded or run."""
    each: Mapping[int, "Tally"] = field(default_factory=dict)
    """The share of each sample, by its position."""

    @property
    def failed(self) -> bool:
        return bool(self.error) or any(found.wrong for found in self.miscompiled.values())

    def __add__(self, other: "Tally") -> "Tally":
        return Tally(
            tuple(a + b for a, b in zip_longest(self.outputs, other.outputs, fillvalue=Power())),
            self.rows + other.rows,
            self.agreeing + other.agreeing,
            self.right + other.right,
            self.float_right + other.float_right,
            {**self.miscompiled, **other.miscompiled},
            self.error or other.error,
            {**self.each, **other.each},
        )

    def accuracy(self, evidence: Evidence, held_out: bool, labelled: bool) -> Accuracy:
        outputs, rows = tuple(power.db for power in self.outputs), self.rows
        return Accuracy(
            min(outputs, default=200.0),
            evidence,
            len(self.each),
            held_out,
            outputs,
            self.agreeing / rows if rows else None,
            self.right / rows if rows and labelled else None,
            self.float_right / rows if rows and labelled else None,
        )

    def of_sample(self, position: int) -> "Tally":
        return replace(self, each={position: self})


def _failed(error: Exception) -> Tally:
    return Tally(error=f"{type(error).__name__}: {str(error).strip()[:1500]}")


@dataclass(frozen=True)
class Emit:
    linked: Linked
    timeout: float

    def __call__(self) -> bytes | Tally:
        from hetq.lowering.link import emit

        model = self.linked.snapshot.model
        try:
            return emit(
                self.linked.program, self.linked.contents(), model.state, model.writes, model.trees
            )
        except Exception as error:
            return _failed(error)


@dataclass(frozen=True)
class Measure:
    """Compares the compiled program with the float model, and its delegates with their simulations.

    Given a `pte`, it runs that and checks nothing. Otherwise it runs the program in segments.
    """

    source: Linked | tuple[Snapshot, bytes]
    samples: Stash
    positions: Sequence[int]
    labels: Mapping[int, torch.Tensor]
    ends: Mapping[str, QParams]
    timeout: float
    check: bool = False
    portable_too: bool = True

    def __call__(self) -> Tally:
        try:
            return self._measure()
        except Exception as error:
            return _failed(error)

    def _measure(self) -> Tally:
        from hetq.analysis.running import Segmented
        from hetq.lowering import runtime

        linked, segmented = self.source, None
        snapshot = linked.snapshot if isinstance(linked, Linked) else linked[0]
        model = snapshot.model
        compiled: Any
        if isinstance(linked, Linked):
            segmented = Segmented(linked.contents(), linked.adapters, self.portable_too)
            compiled = Calls(model, linked.program, segmented)
        else:
            compiled = runtime.method_of(model, linked[1])
        reference = Calls(model, model.program, Interpreter(snapshot.contents()))
        names = [name for name in model.program.inputs if name not in model.state]
        returned = model.program.outputs[len(model.writes) :]
        grids, tally = [self.ends.get(getattr(out, "name", "")) for out in returned], Tally()
        for call, position in enumerate(self.positions):
            if segmented:
                segmented.checking = self.check and call < CHECKED_SAMPLES
            sample = self.samples[position]
            given = [quantized(v, self.ends.get(n)) for n, v in zip(names, sample, strict=True)]
            wanted, got = reference(sample), list(map(_dequantized, compiled(given), grids))
            tally += compared(wanted, got, self.labels.get(position)).of_sample(position)
        return tally + Tally(miscompiled=segmented.miscompiled() if segmented else {})


@dataclass(frozen=True)
class Trial:
    """Runs one region by itself on the float model's values, to see whether it shows a fault."""

    linked: Linked
    samples: Stash
    timeout: float

    def __call__(self) -> Tally:
        from hetq.analysis.running import Segmented

        linked, contents = self.linked, self.linked.contents()
        samples = (self.samples[n] for n in range(min(self.samples.count, CHECKED_SAMPLES)))
        segmented = Segmented(contents, linked.adapters, portable_too=True)
        try:
            for inputs in float_values(
                linked.snapshot.model, contents, list(linked.program.inputs), samples
            ):
                segmented.run(linked.program, inputs)
        except Exception as error:
            return _failed(error)
        return Tally(miscompiled=segmented.miscompiled())


def quantized(value: Any, grid: QParams | None) -> Any:
    if grid is None:
        return value
    integers = (value / grid.scales[0]).round() + grid.zero_points[0]
    return integers.clamp(grid.qmin, grid.qmax).to(getattr(torch, grid.dtype))


def _dequantized(value: Any, grid: QParams | None) -> Any:
    return value if grid is None else (value.float() - grid.zero_points[0]) * grid.scales[0]


def compared(wanted: Sequence[Any], got: Sequence[Any], labels: torch.Tensor | None) -> Tally:
    pairs = [(a, b) for a, b in zip(wanted, got, strict=True) if isinstance(a, torch.Tensor)]
    # An index that is off by one says nothing of how close the scores were.
    pairs = [(a, b) for a, b in pairs if a.is_floating_point()] or pairs
    powers = tuple(Power.between(a, b) for a, b in pairs)
    scores, own = pairs[0] if pairs else (None, None)
    if (
        scores is None
        or own is None
        or scores.dim() != 2
        or scores.shape != own.shape
        or scores.shape[1] < 2
    ):
        return Tally(powers)
    classes, found = scores.float().argmax(1), own.float().argmax(1)
    right, float_right = (
        int((choice == labels.flatten()).sum()) if labels is not None else 0
        for choice in (found, classes)
    )
    return Tally(powers, len(classes), int((classes == found).sum()), right, float_right)
