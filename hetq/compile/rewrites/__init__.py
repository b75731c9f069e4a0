"""Other forms of the ops that a target would leave to portable kernels. This runs in a worker.

A rewrite is a file with `WHAT` and `rewrite(form)`, and its line in `_EARLY` or `_LATE`. It is used
only if the target leaves less of it than of the op, and if it gives the op's values on the user's
first sample.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import xxhash
from cachetools import LRUCache

from hetq.backends import KernelBackend
from hetq.backends.registry import Adapter
from hetq.calibrate.observers import calibrate_blindly
from hetq.compile.quantize import Hazards, quantize
from hetq.compile.rewrites import (
    attention,
    batched_product,
    constants,
    image_mean,
    padding,
    pool_1d,
    reshape,
    rms_norm,
    row_mean,
    scalar_operand,
    siblings,
    spelling,
    window,
)
from hetq.compile.rewrites.form import Form
from hetq.compile.watching import left_over
from hetq.ir import ops
from hetq.ir.capture import Capture
from hetq.ir.interpret import Interpreter
from hetq.ir.materialize import Materializer
from hetq.ir.program import Program, Ref, Spec, Step, Weight
from hetq.ir.tensors import Contents
from hetq.trees import leaves

_EARLY = (pool_1d, rms_norm, spelling, window)
"""Before quantizing, for the ops that a quantizer would pass over."""
_LATE = (attention, batched_product, image_mean, padding, reshape, row_mean, scalar_operand)
"""After it, so that no grid changes and the new steps stay in float."""
Sample = Callable[[], Sequence[Any]] | None
"""Gives the region's inputs in one call."""


@dataclass(frozen=True)
class _Recipe:
    """Its inputs stand for the op's tensors and sizes, in the order of its arguments."""

    program: Program
    what: str


_recipes = LRUCache[tuple[Adapter, bool, str], _Recipe | None](4096)
"""A recipe is chosen for an op by itself, so it does not depend on what a worker did before."""


def for_quantizer(
    region: Program, contents: Contents, adapter: Adapter, sample: Sample
) -> tuple[Program, dict[str, str]]:
    """The float region, with what each of the user's ops became."""
    if issubclass(adapter.kind, KernelBackend):
        return region, {}
    return _with_recipes(region, contents, adapter, sample, early=True)


def rewritten(
    region: Program, contents: Contents, adapter: Adapter, sample: Sample
) -> tuple[Program, dict[str, str]]:
    """The same for a region that has been quantized."""
    backend = adapter.create()
    region, gone = constants.folded(region, contents, backend.folds_weights)
    became = {step.origin or "": constants.WHAT for step in gone if step.base not in ops.QDQ}
    # A backend with passes of its own has chosen its forms already.
    has_passes = isinstance(backend, KernelBackend) or backend.own_steps() - {"after_lowering"}
    if not backend.takes_float or has_passes:
        return region, became
    region, more = _with_recipes(region, contents, adapter, sample, early=False)
    region, _ = constants.folded(region, contents, backend.folds_weights)
    return siblings.together(region), became | more


def _with_recipes(
    region: Program, contents: Contents, adapter: Adapter, sample: Sample, early: bool
) -> tuple[Program, dict[str, str]]:
    recipes = {s.name: found for s in region.steps if (found := _recipe(region, s, adapter, early))}
    if not recipes:
        return region, {}
    if sample:
        _Checking(contents, recipes).run(region.returning(map(Ref, recipes)), sample())
    steps, became = dict[str, Step](), {}
    for step in region.steps:
        if recipe := recipes.get(step.name):
            _paste(step, recipe.program, steps)
            became[step.origin or ""] = recipe.what
        else:
            steps[step.name] = step
    return replace(region, steps=tuple(steps.values())).returning(region.outputs), became


def _operands(step: Step) -> list[Any]:
    return [leaf for leaf in leaves((step.args, step.kwargs)) if isinstance(leaf, (Ref, Weight))]


def _alone(region: Program, step: Step) -> Program:
    inputs: dict[str, Any] = {}

    def operand(leaf: Ref | Weight) -> Ref:
        value = leaf.spec if isinstance(leaf, Weight) else region.values[leaf.name]
        inputs[name := f"operand_{len(inputs)}"] = value
        return Ref(name)

    op = step.mapped((Ref, Weight), operand)
    op = Step("op", op.op, op.args, op.kwargs, op.value, parameters=op.parameters)
    return Program(inputs, (op,), (Ref("op"),), region.symbols)


def _recipe(region: Program, step: Step, adapter: Adapter, early: bool) -> _Recipe | None:
    if step.base in ops.QDQ or not isinstance(step.value, Spec) or any(step.find(Program)):
        return None
    if (key := (adapter, early, repr(alone := _alone(region, step)))) not in _recipes:
        _recipes[key] = _best(alone, adapter, early)
    return _recipes[key]


def _best(alone: Program, adapter: Adapter, early: bool) -> _Recipe | None:
    def left(program: Program) -> float:
        backend = adapter.create()
        if early:
            try:
                program, _ = quantize(program, contents, backend, (), Hazards(), calibrate_blindly)
            except Exception:
                return math.inf
        return left_over(constants.folded(program, contents, True)[0], contents, backend)

    contents = Contents()
    for rewrite in _EARLY if early else _LATE:
        if result := rewrite.rewrite(form := Form(alone)):
            # Through a graph, which gives each new step its type.
            typed = Capture(contents).module(Materializer(form.giving(result), contents).module())
            other = replace(typed, symbols=alone.symbols)
            if (before := left(alone)) and left(other) < before:
                return _Recipe(other, rewrite.WHAT)
    return None


class _Checking(Interpreter):
    """Drops each recipe that does not give its op's values."""

    def __init__(self, contents: Contents, recipes: dict[str, _Recipe]) -> None:
        super().__init__(contents)
        self._recipes = recipes

    def call(self, step: Step, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        value = super().call(step, args, kwargs)
        if recipe := self._recipes.get(step.name):
            pairs = zip(leaves((step.args, step.kwargs)), leaves((args, kwargs)), strict=True)
            operands = [actual for leaf, actual in pairs if isinstance(leaf, (Ref, Weight))]
            [other] = Interpreter(self.contents).run(recipe.program, operands)
            scale = float(value.nan_to_num(0, 0, 0).abs().max()) if value.numel() else 0
            if other.shape != value.shape or not torch.allclose(other, value, 1e-3, 1e-4 * scale):
                del self._recipes[step.name]
        return value


def _paste(step: Step, recipe: Program, steps: dict[str, Step]) -> None:
    """A part that is there already, such as a mask's bias from an earlier layer, is used again."""
    held = dict(zip(recipe.inputs, _operands(step), strict=True))
    for part in recipe.steps:
        new = part.mapped(Ref, lambda ref: held[ref.name])
        last = Ref(part.name) == recipe.outputs[0]
        name = step.name if last else f"{part.base}_{_digest(new)}"
        where = {"origin": step.origin, "scope": step.scope, "source": step.source}
        steps.setdefault(name, replace(new, name=name, **where))  # type: ignore[arg-type]
        held[part.name] = Ref(name)


def _digest(step: Step) -> str:
    return xxhash.xxh3_64_hexdigest(repr((step.op, step.args, step.kwargs)).encode())
