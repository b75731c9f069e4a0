"""A float model with its weights in a blob, as jobs take it, and calling it sample by sample."""

import os
import pickle
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from hetq.ir.describe import macs
from hetq.ir.float_model import FloatModel
from hetq.ir.interpret import Interpreter
from hetq.ir.program import Program, Ref, Weight
from hetq.ir.tensors import Contents
from hetq.jobs.blobs import Blob
from hetq.jobs.operators import Library, named
from hetq.jobs.worker import checkpoint

Sample = tuple[torch.Tensor | int | float | bool | str | None, ...]
"""The inputs of one call: flat, in the order of the program's user inputs."""


@dataclass(frozen=True)
class StoredModel:
    blob: Blob
    macs: int
    libraries: tuple[Library, ...]
    """Those of its custom operators, which a worker loads as the job arrives."""

    @staticmethod
    def write(model: FloatModel, contents: Contents) -> "StoredModel":
        keys = [weight.key for weight in (*model.state.values(), *_weights_of(model.program))]
        work = sum(macs(model.program, step) for step in model.program.steps)
        blob = Blob.write([model, {key: contents[key] for key in keys}])
        return StoredModel(blob, work, named() if model.custom else ())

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
        return Contents({**self.blob.mapped(1), **extra}, self.blob.mapped(1))

    def with_added(self, pickled: Iterable[bytes]) -> Contents:
        """With what lowerings added: new weights, and compiled code."""
        return self.contents({k: v for part in pickled for k, v in pickle.loads(part).items()})


def _weights_of(program: Program) -> Iterator[Weight]:
    yield from (output for output in program.outputs if isinstance(output, Weight))
    for step in program.steps:
        yield from step.find(Weight)
        for inner in step.find(Program):
            yield from _weights_of(inner)


class Calls:
    """Runs a program of the model's signature on one sample after another, carrying its state."""

    def __init__(self, model: FloatModel, program: Program, interpreter: Interpreter) -> None:
        self._model, self._program, self._interpreter = model, program, interpreter
        self._state = {name: interpreter.contents[w.key] for name, w in model.state.items()}

    def inputs(self, sample: Sample) -> list[Any]:
        given = iter(sample)
        return [self._state[n] if n in self._state else next(given) for n in self._program.inputs]

    def __call__(self, sample: Sample) -> tuple[Any, ...]:
        checkpoint()
        outputs = self._interpreter.run(self._program, self.inputs(sample))
        for name, value in zip(self._model.writes, outputs, strict=False):
            if name in self._state:
                self._state[name] = value
        return outputs[len(self._model.writes) :]


def float_values(
    model: FloatModel, contents: Contents, names: Sequence[str], samples: Iterable[Sample]
) -> Iterator[list[Any]]:
    """The float model's values of these tensors for each sample, computing no more than needed."""
    writes = model.program.outputs[: len(model.writes)]
    calls = Calls(
        model, model.program.returning([*writes, *map(Ref, names)]), Interpreter(contents)
    )
    for sample in samples:
        yield [v.contiguous() if isinstance(v, torch.Tensor) else v for v in calls(sample)]
