"""The jobs that link a program and run it. They import ExecuTorch only once in a worker."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from hetq.analysis.verify.tally import Tally, compared
from hetq.backends.blame import described
from hetq.backends.registry import Adapter
from hetq.calibrate.samples import Samples
from hetq.graph.model import QParams
from hetq.ir.interpret import Interpreter, Watcher
from hetq.ir.program import Program, Step, Weight, leaves
from hetq.ir.roles import roles
from hetq.ir.stored import Calls, StoredModel, float_values
from hetq.ir.tensors import Contents

CHECKED_SAMPLES = 2
"""On how many samples each delegate is compared with its simulation."""


@dataclass(frozen=True)
class Linked:
    """A program with all that it refers to."""

    snapshot: StoredModel
    program: Program
    extra: tuple[bytes, ...]
    adapters: Mapping[str, Adapter]
    """By the name of the step that calls a delegate."""

    def contents(self) -> Contents:
        return self.snapshot.with_added(self.extra)


def _failed(error: Exception, call: int | None = None) -> Tally:
    machine = isinstance(error, (OSError, MemoryError))
    return Tally(error=described(error), failed_in=call, repeatable=not machine)


@dataclass(frozen=True)
class Emit:
    linked: Linked
    timeout: float

    def __call__(self) -> bytes | Tally:
        from hetq.link.emit import emit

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

    source: Linked | tuple[StoredModel, bytes]
    samples: Samples
    calls: Sequence[int]
    labels: Mapping[int, torch.Tensor]
    ends: Mapping[str, QParams]
    timeout: float
    checked: Collection[int] = ()
    """The calls in which each delegate is compared with its simulation."""
    portable_too: bool = True
    keep: bool = False
    """Whether to give the outputs themselves too."""

    def __call__(self) -> Tally:
        from hetq.run.segments import Segmented
        from hetq.upstream import runtime

        linked, segmented = self.source, None
        snapshot = linked.snapshot if isinstance(linked, Linked) else linked[0]
        model, samples = snapshot.model, self.samples
        compiled: Any
        if isinstance(linked, Linked):
            segmented = Segmented(linked.contents(), linked.adapters, self.portable_too)
            compiled = Calls(model, linked.program, segmented)
        else:
            compiled = runtime.method_of(model, linked[1])
        reference = Calls(model, model.program, Interpreter(snapshot.contents()))
        grids = [self.ends.get(getattr(out, "name", "")) for out in model.outputs]
        jobs, tally = roles(model), []
        for call in self.calls:
            if segmented:
                segmented.checking = call in self.checked
            sample = samples[samples.order[call]]
            given = map(quantized, sample, map(self.ends.get, model.inputs))
            wanted = reference(sample)
            try:
                got = list(map(_dequantized, compiled(list(given)), grids))
            except Exception as error:
                return _failed(error, call)
            own = call < samples.count
            one = compared(call, jobs, wanted, got, self.labels.get(call), self.keep and own)
            tally.append(one if own else Tally(one.calls))
        return Tally.sum([*tally, Tally(miscompiled=segmented.miscompiled() if segmented else {})])


@dataclass(frozen=True)
class Trial:
    """Runs one region by itself on the float model's values, to see whether it shows a fault."""

    linked: Linked
    samples: Samples
    calls: Sequence[int]
    timeout: float

    def __call__(self) -> Tally:
        from hetq.run.segments import Segmented

        linked, contents = self.linked, self.linked.contents()
        samples = (self.samples[self.samples.order[call]] for call in self.calls)
        segmented = Segmented(contents, linked.adapters, portable_too=True)
        names = list(linked.program.inputs)
        for inputs in float_values(linked.snapshot.model, contents, names, samples):
            try:
                segmented.run(linked.program, inputs)
            except Exception as error:
                return _failed(error)
        return Tally(miscompiled=segmented.miscompiled())


@dataclass(frozen=True)
class FirstNaN:
    """Gives the float model's first op to make a NaN in a call, and any weight to blame."""

    snapshot: StoredModel
    samples: Samples
    call: int

    def __call__(self) -> tuple[str, str | None] | None:
        model, contents, found = self.snapshot.model, self.snapshot.contents(), list[Step]()

        def watch(step: Step, value: Any) -> None:
            if not found and any(torch.is_tensor(v) and v.isnan().any() for v in leaves(value)):
                found.append(step)

        floats = Calls(model, model.program, Watcher(contents, watch))
        for position in self.samples.order[0 if model.state else self.call : self.call + 1]:
            floats(self.samples[position])
        if not found:
            return None
        weights = (w.name for w in found[0].find(Weight) if not contents[w.key].isfinite().all())
        return model.units[found[0].name], next(weights, None)


def quantized(value: Any, grid: QParams | None) -> Any:
    if grid is None:
        return value
    integers = (value / grid.scales[0]).round() + grid.zero_points[0]
    return integers.clamp(grid.qmin, grid.qmax).to(getattr(torch, grid.dtype))


def _dequantized(value: Any, grid: QParams | None) -> Any:
    return value if grid is None else (value.float() - grid.zero_points[0]) * grid.scales[0]
