"""A float model with its weights in a blob, as jobs take it, and calling it sample by sample."""

import os
import pickle
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from hetq.ir.describe import macs
from hetq.ir.float_model import FloatModel
from hetq.ir.interpret import Interpreter
from hetq.ir.language import ATTENTION
from hetq.ir.program import Program, Ref, Step, Weight
from hetq.ir.tensors import Contents
from hetq.jobs.blobs import Blob, Parcel, sweep
from hetq.jobs.operators import Library, named
from hetq.jobs.worker import checkpoint

Sample = tuple[torch.Tensor | int | float | bool | str | None, ...]
"""The inputs of one call: flat, in order. If the model has methods, the name of one comes first."""
_KNOWN = "known"


@dataclass(frozen=True)
class StoredModel:
    blob: Blob
    weights: Blob
    macs: int
    libraries: tuple[Library, ...]
    """Those of its custom operators, which a worker loads as the job arrives."""

    @staticmethod
    def write(model: FloatModel, contents: Contents) -> "StoredModel":
        sweep()  # to make room
        keys = [weight.key for weight in (*model.state.values(), *_weights_of(model.program))]
        return StoredModel.of(model, Blob.write([{key: contents[key] for key in keys}]))

    @staticmethod
    def of(model: FloatModel, weights: Blob) -> "StoredModel":
        work = sum(macs(model.program, step) for step in model.program.steps)
        return StoredModel(Blob.write([model]), weights, work, named() if model.custom else ())

    @property
    def model(self) -> FloatModel:
        return self.blob[0]

    def timeout(self, units: Iterable[str] | None = None, calls: int = 1) -> float:
        """Seconds after which a job on these units, or all, is hung: some 20 times its need."""
        if fixed := os.environ.get("HETQ_TIMEOUT"):
            return float(fixed)
        model = self.model
        steps = [step for unit in units or model.steps for step in model.steps[unit]]
        weights = sum(model.program.nbytes(w.spec) for step in steps for w in step.find(Weight))
        return 60 + 2 * len(steps) + weights / 2e5 + calls * (self.macs / 2e8 + len(steps) / 100)

    def contents(self, extra: Mapping[str, Any] = {}) -> Contents:
        return Contents({**self.weights.mapped(0, to_read=True), **extra}, self.weights.mapped(0))

    def with_added(self, added: Iterable[Blob]) -> Contents:
        """With what lowerings added, each as `packed` it."""
        extra: dict[str, Any] = {}
        for blob in added:
            extra |= blob.mapped(0)
            extra |= {key: pickle.loads(code.numpy()) for key, code in blob.mapped(1).items()}
        return self.contents(extra)


def packed(added: Mapping[str, Any]) -> Parcel:
    """New weights, and compiled code. Only workers open it."""
    tensors = {key: value for key, value in added.items() if torch.is_tensor(value)}
    code = {
        key: memoryview(pickle.dumps(value, pickle.HIGHEST_PROTOCOL))
        for key, value in added.items()
        if key not in tensors
    }
    return Parcel.of([tensors, code])


def _weights_of(program: Program) -> Iterator[Weight]:
    yield from (output for output in program.outputs if isinstance(output, Weight))
    for step in program.steps:
        yield from step.find(Weight)
        for inner in step.find(Program):
            yield from _weights_of(inner)


class Calls:
    """Runs a program of the model's signature on one sample after another, carrying its state."""

    def __init__(self, model: FloatModel, program: Program, interpreter: Interpreter) -> None:
        self._model, self._interpreter = model, interpreter
        self._programs = {method: model.part(program, method) for method in model.each}
        self._state = {name: interpreter.contents[w.key] for name, w in model.state.items()}

    def inputs(self, sample: Sample) -> dict[str, Any]:
        method, given = self._model.called(sample)
        names, rest = self._programs[method].inputs, iter(given)
        return {name: self._state[name] if name in self._state else next(rest) for name in names}

    def __call__(self, sample: Sample) -> tuple[Any, ...]:
        method = self._model.called(sample)[0]
        return self._model.among_all(method, self.run(self._programs[method], sample))

    def run(self, program: Program, sample: Sample) -> tuple[Any, ...]:
        """`program` has the inputs and the writes of the sample's method, and any outputs."""
        checkpoint()
        writes = self._model.each[self._model.called(sample)[0]].writes
        outputs = self._interpreter.run(program, list(self.inputs(sample).values()))
        for name, value in zip(writes, outputs, strict=False):
            if name in self._state:
                self._state[name] = value
        return outputs[len(writes) :]


class _Recalling(Interpreter):
    def __init__(self, contents: Contents, known: Mapping[str, Sequence[Any]]) -> None:
        super().__init__(contents)
        self._known = {name: iter(values) for name, values in known.items()}

    def call(self, step: Step, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return (
            next(self._known[step.name]) if step.op == _KNOWN else super().call(step, args, kwargs)
        )


def float_values(
    model: FloatModel,
    contents: Contents,
    names: Sequence[str],
    samples: Iterable[Sample],
    known: Mapping[str, Sequence[Any]] = {},
    once: bool = False,
) -> Iterator[list[Any]]:
    """The float model's values of these tensors in each call of their method.

    It computes no more than they need. `known` has the values of some steps in each call, and
    `once` says that there is only one sample, so that nothing needs to be remembered.
    """
    methods, programs = model.having(names), {}
    for method, own in model.each.items():
        steps = (
            replace(s, op=_KNOWN, args=(), kwargs={}) if s.name in known else s
            for s in own.program.steps
        )
        programs[method] = replace(own.program, steps=tuple(steps)) if known else own.program
    needed = programs[methods[0]].returning(map(Ref, names))
    stateful = not once and any(needed.users.get(name) or name in names for name in model.state)
    slots = {step.arguments["slot"] for step in needed.steps if step.base == ATTENTION}
    for method, program in programs.items():
        written = program.outputs[: len(model.each[method].writes)]
        wanted = (
            names
            if method in methods
            else [
                s.name
                for s in program.steps
                if s.base == ATTENTION and s.arguments["slot"] in slots
            ]
        )
        kept = written if stateful else [None] * len(written)
        programs[method] = program.returning([*kept, *map(Ref, wanted)])
    calls = Calls(model, model.program, _Recalling(contents, known))
    for sample in samples:
        values = calls.run(programs[method := model.called(sample)[0]], sample)
        if method in methods:
            yield [v.contiguous() if isinstance(v, torch.Tensor) else v for v in values]
