"""Other forms of the ops that a target would leave to portable kernels. This runs in a worker.

A rewrite is a file with `WHAT` and `rewrite(form)`, and its line in `_REWRITES`. It is used only
if the target's partitioner leaves less of it than of the op, and if it gives the op's values on
the user's first sample. Regions are rewritten after they are quantized, so no grid changes.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import xxhash
from cachetools import LRUCache

from hetq.backends import Backend, KernelBackend
from hetq.backends.registry import Adapter
from hetq.compile.rewrites import attention, batched_product, constants, reshape, scalar_operand
from hetq.compile.rewrites.form import Form
from hetq.compile.watching import left_over
from hetq.ir import ops
from hetq.ir.capture import Capture
from hetq.ir.interpret import Interpreter
from hetq.ir.materialize import Materializer
from hetq.ir.program import Program, Ref, Spec, Step, Weight
from hetq.ir.tensors import Contents
from hetq.trees import leaves

_REWRITES = (attention, batched_product, reshape, scalar_operand)


@dataclass(frozen=True)
class _Recipe:
    """Its inputs stand for the op's tensors and sizes, in the order of its arguments."""

    program: Program
    what: str


_recipes = LRUCache[tuple[Adapter, str], _Recipe | None](4096)
"""A recipe is chosen for an op by itself, so it does not depend on what a worker did before."""


def rewritten(
    region: Program,
    contents: Contents,
    adapter: Adapter,
    sample: Callable[[], Sequence[Any]] | None,
) -> tuple[Program, dict[str, str]]:
    """With what each of the user's ops became. `sample` gives the region's inputs in one call."""
    backend = adapter.create()
    region, gone = constants.folded(region, contents, backend.folds_weights)
    became = {step.origin or "": constants.WHAT for step in gone if step.base not in ops.QDQ}
    # A backend with passes of its own has chosen its forms already.
    has_passes = isinstance(backend, KernelBackend) or backend.own_steps() - {"after_lowering"}
    if not backend.takes_float or has_passes or not backend.partitioner():
        return region, became
    recipes = {s.name: found for s in region.steps if (found := _recipe(region, s, adapter))}
    if recipes and sample:
        _Checking(contents, recipes).run(region.returning(map(Ref, recipes)), sample())
    steps: dict[str, Step] = {}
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


def _recipe(region: Program, step: Step, adapter: Adapter) -> _Recipe | None:
    if step.base in ops.QDQ or not isinstance(step.value, Spec) or any(step.find(Program)):
        return None
    if (key := (adapter, repr(alone := _alone(region, step)))) not in _recipes:
        _recipes[key] = _best(alone, adapter.create())
    return _recipes[key]


def _best(alone: Program, backend: Backend) -> _Recipe | None:
    for rewrite in _REWRITES:
        if result := rewrite.rewrite(form := Form(alone)):
            contents = Contents()
            # Through a graph, which gives each new step its type.
            typed = Capture(contents).module(Materializer(form.giving(result), contents).module())
            other = replace(typed, symbols=alone.symbols)
            if left_over(other, backend) < left_over(alone, backend):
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
