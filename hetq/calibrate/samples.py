"""The calls that calibrate and check a model: the user's samples, and extremes made from them.

Ranges that hold for the data may not hold at the ends of a dynamic size, or once state has built
up. So hetq crops and tiles the user's samples to those ends, and repeats them for a long run.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import cycle, islice
from typing import Any

import torch

from hetq.ir.describe import macs
from hetq.ir.float_model import FloatModel
from hetq.ir.interpret import Interpreter
from hetq.ir.program import Program, Spec
from hetq.ir.stored import Calls, Sample
from hetq.ir.tensors import Contents
from hetq.jobs.blobs import Blob
from hetq.trees import leaves

_AT_EACH_END = 2
_MOST_MACS = 5e10
_MOST_BYTES = 256 << 20
"""Of one call, and of one tensor. A larger end is approached only as far as these allow."""
_LONG_RUN = range(32, 513)
_LONG_RUN_WORK = 2e10
_STEP = 2e6
"""The multiply-accumulates that take as long as interpreting one step does."""


@dataclass(frozen=True)
class Samples:
    """`given` are the user's own. Those that hetq made follow from them, and come after them."""

    given: Blob
    made: Blob = field(repr=False)
    order: tuple[int, ...] = field(repr=False)
    """The sample of each call. The user's come first, in their order."""
    extremes: tuple[str | None, ...] = field(repr=False)
    """For each call, the extreme that it stands for, such as "at the largest size, x [1, 64]"."""
    untried: tuple[str, ...] = field(repr=False)
    """The extremes that could not be made, each with the reason."""
    waypoints: Mapping[int, tuple[Blob, int]] = field(
        default_factory=dict, repr=False, compare=False
    )
    """For a sample, where calibration has left the values of some steps. They only save time."""

    @property
    def count(self) -> int:
        return len(self.given)

    def __getitem__(self, position: int) -> Sample:
        return self.given[position] if position < self.count else self.made[position - self.count]

    def calls(self) -> Iterator[Sample]:
        return (self[position] for position in self.order)

    @property
    def one_of_each(self) -> list[int]:
        """The first call of each extreme."""
        return [self.extremes.index(name) for name in dict.fromkeys(self.extremes) if name]


def with_extremes(given: Sequence[Sample], model: FloatModel, contents: Contents) -> Samples:
    floats, count = Calls(model, model.program, Interpreter(contents)), len(given)
    if model.state:
        for sample in given:
            _runs(floats, sample)
    made, untried = list[tuple[str, Sample]](), list[str]()
    # A language model is tried at its ends as it is judged.
    for method, own in model.each.items() if given and not model.language else ():
        calls = [sample for sample in given if sample[0] == method] if model.methods else given
        for name, sizes in _ends(own, untried):
            shapes = [method] * bool(model.methods) + _shapes(own, sizes)
            if not any(list(map(_shape, sample)) == shapes for sample in calls):
                resized = [tuple(map(_resized, near, shapes)) for near in _nearest(calls, shapes)]
                if usable := [sample for sample in resized if _runs(floats, sample)]:
                    made += [(name, sample) for sample in usable]
                else:
                    untried.append(f"{name}, as the float model fails on your samples cut to that")
    order = list(range(count + len(made)))
    extremes = [*[None] * count, *(name for name, _ in made)]
    if model.state and given:
        again = islice(cycle(range(count)), max(0, _run_length(model.program) - len(order)))
        repeats = list(_while_it_runs(floats, given, again))
        late = len(repeats) // 4
        order += repeats
        extremes += [None] * (len(repeats) - late) + [f"after {len(order) - late} calls"] * late
    stored = given if isinstance(given, Blob) else Blob.write(given)
    more = Blob.write(sample for _, sample in made)
    return Samples(stored, more, tuple(order), tuple(extremes), tuple(untried))


def work_of(program: Program) -> float:
    """Of one call in torch, in multiply-accumulates."""
    return sum(macs(program, step) + _STEP for step in program.steps) or 1


def _run_length(program: Program) -> int:
    return min(max(int(_LONG_RUN_WORK / work_of(program)), _LONG_RUN[0]), _LONG_RUN[-1])


def _while_it_runs(floats: Calls, given: Sequence[Sample], order: Iterator[int]) -> Iterator[int]:
    """A cache fills up, and then the float model itself fails."""
    for position in order:
        if not _runs(floats, given[position]):
            return
        yield position


def _runs(floats: Calls, sample: Sample) -> bool:
    try:
        outputs = floats(sample)
    except Exception:
        return False
    return not any(torch.is_tensor(output) and output.isnan().any() for output in outputs)


def _ends(model: FloatModel, untried: list[str]) -> Iterator[tuple[str, dict[Any, int]]]:
    program = model.program
    bounds = {s: program.symbols[s] for s in model.input_symbols}
    if not bounds:
        return
    low = {s: max(1, int(each.low)) for s, each in bounds.items()}
    yield f"at the smallest size, {_described(model, low)}", low
    if model.unbounded:
        return
    sizes = high = {s: int(each.high) for s, each in bounds.items()}
    example = {s: each.example or 1 for s, each in bounds.items()}
    while sizes != example and not _affordable(program, sizes):
        sizes = {s: max(size // 2, example[s]) for s, size in sizes.items()}
    if sizes != high:
        untried.append(f"at the largest size, {_described(model, high)}, which would take too long")
    yield (
        f"at {'the largest' if sizes == high else 'a large'} size, {_described(model, sizes)}",
        sizes,
    )


def _at(program: Program, sizes: Mapping[Any, int]) -> Program:
    symbols = {s: replace(b, example=sizes.get(s, b.example)) for s, b in program.symbols.items()}
    return replace(program, symbols=symbols)


def _affordable(program: Program, sizes: Mapping[Any, int]) -> bool:
    sized = _at(program, sizes)
    largest = max(map(sized.nbytes, sized.values.values()))
    return largest <= _MOST_BYTES and sum(macs(sized, s) for s in sized.steps) <= _MOST_MACS


def _shapes(model: FloatModel, sizes: Mapping[Any, int]) -> list[Any]:
    """For each input: a tensor's shape, or the value of any other."""
    sized = _at(model.program, sizes)

    def at(value: Any) -> Any:
        if isinstance(value, Spec):
            return list(map(sized.size, value.shape))
        return sized.size(value) if hasattr(value, "free_symbols") else value

    return list(map(at, model.inputs.values()))


def _described(model: FloatModel, sizes: Mapping[Any, int]) -> str:
    """The first input that depends on each dynamic size."""
    shapes = dict(zip(model.inputs, _shapes(model, sizes), strict=True))
    names = dict.fromkeys(name for name, _ in model.input_symbols.values())
    return " and ".join(f"{name} {shapes[name]}" for name in names)


def _shape(value: Any) -> Any:
    return list(value.shape) if torch.is_tensor(value) else value


def _nearest(given: Sequence[Sample], shapes: list[Any]) -> list[Sample]:
    def size(shapes: Any) -> int:
        return sum(math.prod(leaves(shape)) for shape in shapes if isinstance(shape, list))

    distances = [abs(size(map(_shape, sample)) - size(shapes)) for sample in given]
    return [given[n] for n in sorted(range(len(given)), key=distances.__getitem__)[:_AT_EACH_END]]


def _resized(value: Any, shape: Any) -> Any:
    """Tiled, or with its middle cut out: a text keeps the tokens that open and close it."""
    if not torch.is_tensor(value):
        return shape
    for axis, (have, want) in enumerate(zip(value.shape, shape, strict=True)):
        index = torch.arange(want)
        index = index % have if want > have else index + (index >= (want + 1) // 2) * (have - want)
        value = value.index_select(axis, index)
    return value
