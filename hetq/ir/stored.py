"""A model and its samples in files, which each worker maps instead of receiving a copy."""

import math
import mmap
import pickle
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
import xxhash

from hetq.files import scratch_space
from hetq.ir.float_model import FloatModel
from hetq.ir.interpret import Interpreter
from hetq.ir.program import Program, Ref, Weight, map_leaves
from hetq.ir.stored import Sample
from hetq.ir.tensors import Contents, raw
from hetq.jobs.worker import checkpoint

_ALIGNMENT = 64


@dataclass(frozen=True)
class _Stored:
    offset: int
    dtype: torch.dtype
    shape: tuple[int, ...]


@dataclass(frozen=True)
class Stash:
    """Values whose tensors are in one file. `digest` covers all of it."""

    path: str
    digest: str
    count: int

    @staticmethod
    @scratch_space()
    def write(path: Path, values: Iterable[Any]) -> "Stash":
        digest = xxhash.xxh3_128()
        with path.open("wb") as file:
            file.write(bytes(_ALIGNMENT))  # an empty file cannot be mapped

            def store(tensor: torch.Tensor) -> _Stored:
                stored = _Stored(file.tell(), tensor.dtype, tuple(tensor.shape))
                digest.update(data := raw(tensor))
                file.write(data)
                file.write(bytes(_ALIGNMENT - len(data) % _ALIGNMENT))
                return stored

            index = [map_leaves(value, torch.Tensor, store) for value in values]
        digest.update(repr(index).encode())
        path.with_suffix(".index").write_bytes(pickle.dumps(index))
        return Stash(str(path), digest.hexdigest(), len(index))

    def __getitem__(self, position: int) -> Any:
        """The mapping is private, so a pass that writes to a weight harms no other job."""
        with Path(self.path).open("rb") as file:
            data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)

        def tensor(stored: _Stored) -> torch.Tensor:
            # Not views of one tensor, since a deep copy of a view copies all of its storage.
            if not (count := math.prod(stored.shape)):
                return torch.empty(stored.shape, dtype=stored.dtype)
            flat = torch.frombuffer(data, dtype=stored.dtype, count=count, offset=stored.offset)
            return flat.view(stored.shape)

        return map_leaves(_index(self)[position], _Stored, tensor)


@lru_cache(maxsize=8)
def _index(stash: Stash) -> list[Any]:
    return pickle.loads(Path(stash.path).with_suffix(".index").read_bytes())


@dataclass(frozen=True)
class Snapshot:
    """A float model with its weights."""

    stash: Stash

    @staticmethod
    def write(path: Path, model: FloatModel, contents: Contents) -> "Snapshot":
        keys = [weight.key for weight in weights_of(model.program, model.state.values())]
        return Snapshot(Stash.write(path, [model, {key: contents[key] for key in keys}]))

    @property
    def model(self) -> FloatModel:
        return _index(self.stash)[0]

    def contents(self, extra: Mapping[str, Any] = {}) -> Contents:
        return Contents({**self.stash[1], **extra}, self.stash[1])

    def with_added(self, pickled: Iterable[bytes]) -> Contents:
        """With what lowerings added: new weights, and compiled code."""
        return self.contents({k: v for part in pickled for k, v in pickle.loads(part).items()})


def weights_of(program: Program, extra: Iterable[Weight] = ()) -> Iterator[Weight]:
    yield from extra
    yield from (output for output in program.outputs if isinstance(output, Weight))
    for step in program.steps:
        yield from step.find(Weight)
        for inner in step.find(Program):
            yield from weights_of(inner)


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
