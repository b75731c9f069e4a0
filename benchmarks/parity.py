"""Takes ExecuTorch's own operator suite through the stock flow and through hetq.

    uv run python benchmarks/parity.py [--count N] [--seed 0] [--every-form]

Each case is tried on XNNPACK int8 in one of four forms: static or with one axis made dynamic, and
whole or cut off from an op on another target. Prints a Markdown table, and exits with 1 if the
stock flow gives a right program where hetq does not.
"""

import argparse
import contextlib
import inspect
import itertools
import pkgutil
import random
import re
import sys
import unittest
import warnings
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from types import SimpleNamespace
from typing import Any

import stock
import torch
from executorch.runtime import Runtime
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram
from torch.utils._pytree import tree_leaves

import hetq
from hetq.jobs.job import WorkerLost
from hetq.jobs.pool import Workers
from hetq.upstream.etdump import use_one_thread

SUITE = "executorch.backends.test.suite.operators"
FORMS = [(dynamic, cut) for dynamic in (False, True) for cut in (False, True)]
_WEIGHTS = 6, 2, 1, 1
"""Of the forms. A dynamic one takes several times as long."""
PLAN = {
    "targets": {
        "int8": {"backend": "xnnpack"},
        "float": {"backend": "xnnpack", "quantization": "none"},
    },
    "default": "int8",
}
RIGHT_DB = 15
MISS = "only the stock flow"


@dataclass(frozen=True)
class Case:
    name: str
    module: nn.Module
    inputs: tuple[Any, ...]


class _Collector:
    """Stands where the suite expects its runner, and only takes note of the models."""

    _flow = SimpleNamespace(quantize=False, name="")

    def __init__(self) -> None:
        self.found: list[tuple[nn.Module, tuple[Any, ...]]] = []

    def lower_and_run_model(self, model: nn.Module, inputs: Any, **options: Any) -> None:
        self.found.append((model.eval(), tuple(inputs)))


def cases() -> Iterator[Case]:
    for file in pkgutil.iter_modules(import_module(SUITE).__path__):
        for name, test in vars(import_module(f"{SUITE}.{file.name}")).items():
            if name.startswith("test_") and inspect.isfunction(test):
                marks = [m.args for m in getattr(test, "pytestmark", ()) if m.name == "parametrize"]
                torch.manual_seed(0)
                collector = _Collector()
                for values in itertools.product(*(values for _, values in marks)):
                    with contextlib.suppress(unittest.SkipTest):
                        test(collector, **dict(zip((key for key, _ in marks), values, strict=True)))
                for number, found in enumerate(collector.found):
                    yield Case(f"{file.name[5:]}.{name[5:]}[{number}]", *found)


class _Cut(nn.Module):
    """The suite's model between two ops that can go to another target."""

    def __init__(self, inner: nn.Module) -> None:
        super().__init__()
        self.inner, self.outer = inner, nn.Hardtanh(-1e3, 1e3)

    def forward(self, inputs: tuple[Any, ...]) -> list[Any]:
        def around(value: Any) -> Any:
            real = isinstance(value, Tensor) and value.is_floating_point()
            return self.outer(value) if real else value

        return list(map(around, tree_leaves(self.inner(*map(around, inputs)))))


def exported(case: Case, dynamic: bool, cut: bool) -> tuple[ExportedProgram, Any] | None:
    """With its dynamic shapes. None if torch cannot export it, or its first input cannot vary."""
    module, inputs = (_Cut(case.module), (case.inputs,)) if cut else (case.module, case.inputs)
    tensors = [value for value in tree_leaves(inputs) if isinstance(value, Tensor)]
    for axis in range(tensors[0].dim()) if dynamic else [None]:
        shapes = None
        if axis is not None:
            shapes, leading = torch.export.ShapesCollection(), tensors[0].shape[: axis + 1]
            size = Dim("size", min=2, max=max(4, 2 * leading[-1]))
            for tensor in (each for each in tensors if each.shape[: axis + 1] == leading):
                shapes[tensor] = {axis: size}
        with contextlib.suppress(Exception):
            return torch.export.export(module, inputs, dynamic_shapes=shapes), shapes
    return None


def is_right(program: ExportedProgram, pte: bytes) -> bool:
    """On the example, in the runtime, against eager PyTorch."""
    arguments = program.example_inputs[0]
    wanted = tree_leaves(program.module()(*arguments))
    loaded = Runtime.get().load_program(pte)
    given = [x.clone() if isinstance(x, Tensor) else x for x in tree_leaves(arguments)]
    got = loaded.load_method("forward").execute(given)[-len(wanted) :]

    def close(exact: Tensor, own: Tensor) -> bool:
        if exact.shape != own.shape:
            return False
        if not exact.is_floating_point():
            return not exact.numel() or (exact == own).double().mean().item() >= 0.8
        exact = exact.detach().double()
        return bool((exact - own).square().sum() <= exact.square().sum() / 10 ** (RIGHT_DB / 10))

    return all(map(close, wanted, got))


@cache
def _by_name() -> dict[str, Case]:
    """Some of the suite's models cannot be pickled, so the judge makes them again."""
    return {case.name: case for case in cases()}


def _stock_is_right(name: str, form: tuple[bool, bool]) -> bool:
    found = exported(_by_name()[name], *form)
    assert found
    program, shapes = found
    with contextlib.suppress(Exception):
        edge = stock.edit(program, [program.example_inputs[0]], shapes)
        return is_right(program, edge.to_executorch().buffer)
    return False


def outcome(case: Case, form: tuple[bool, bool], judge: Workers) -> tuple[str, str]:
    """With hetq's words, if it gives no right program. `judge` is a process that may abort."""

    if not (found := exported(case, *form)):
        return "not exported", ""
    try:
        with hetq.open(found[0], "example", PLAN) as project:
            if form[1] and "outer" in project.graph.modules:
                project.place("float", modules=["outer"])
            result = project.verify()
        said = "" if result.pte else f"{result.findings[0].kind}: {result.findings[0].message}"
    except hetq.HetqError as error:
        said = str(error)
    if not said:
        return "hetq" if is_right(found[0], result.pte) else "hetq, but wrong", ""
    with contextlib.suppress(WorkerLost):
        if judge.submit(import_module("parity")._stock_is_right, case.name, form).result():
            return MISS, said
    return "neither", said


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, help="draw this many cases, and not all")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--every-form", action="store_true", help="and not one drawn for each")
    parser.add_argument("--only", default="", help="the cases whose names have this in them")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    use_one_thread()
    rng, judge = random.Random(arguments.seed), Workers(1)
    drawn = [(case, rng.choices(FORMS, _WEIGHTS)[0]) for case in import_module("parity").cases()]
    drawn = [pair for pair in drawn if re.search(arguments.only, pair[0].name)]
    drawn = rng.sample(drawn, arguments.count or len(drawn))
    if arguments.every_form:
        drawn = [(case, form) for case, _ in drawn for form in FORMS]
    counts: Counter[tuple[tuple[bool, bool], str]] = Counter()
    for case, form in drawn:
        found, said = outcome(case, form, judge)
        counts[form, found] += 1
        print(case.name, _named(form), found, said, sep=" | ", file=sys.stderr, flush=True)
    judge.shutdown()
    kinds = sorted({kind for _, kind in counts})
    print(f"| Form | {' | '.join(kinds)} |\n|---|{'--:|' * len(kinds)}")
    for form in FORMS:
        print(f"| {_named(form)} | {' | '.join(str(counts[form, kind]) for kind in kinds)} |")
    sys.exit(MISS in kinds)


def _named(form: tuple[bool, bool]) -> str:
    return f"{'dynamic' if form[0] else 'static'}, {'cut' if form[1] else 'whole'}"


if __name__ == "__main__":
    main()
