"""Other forms of the ops that a target would leave to portable kernels. This runs in a worker.

A rewrite is a file with `WHAT` and `rewrite(form)`, and its line in `_EARLY` or `_LATE`. It is used
only if the target leaves less of it than of the op, and if it gives the op's values on the user's
first sample.
"""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from cachetools import LRUCache

from hetq.backends import KernelBackend
from hetq.backends.registry import Adapter
from hetq.calibrate.observers import calibrate_blindly
from hetq.calibrate.statistics import Stats
from hetq.compile.quantize import Hazards, quantize
from hetq.compile.rewrites import (
    attention,
    batched_product,
    constants,
    image_mean,
    lookup,
    padding,
    reshape,
    row_mean,
    scalar_operand,
    siblings,
)
from hetq.compile.rewrites.early import (
    pool_1d,
    rms_norm,
    scaled_norm,
    spelling,
    window,
    written_norm,
)
from hetq.compile.rewrites.form import Form, alone, pasted
from hetq.compile.watching import left_over
from hetq.ir import ops
from hetq.ir.interpret import Interpreter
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
    program: Program
    what: str


_recipes = LRUCache[tuple[Adapter, bool, str], _Recipe | None](4096)
"""A recipe is chosen for an op by itself, so it does not depend on what a worker did before."""


def for_quantizer(
    region: Program,
    contents: Contents,
    adapter: Adapter,
    sample: Sample,
    wide: Collection[str],
    stats: Mapping[str, Stats],
) -> tuple[Program, dict[str, str]]:
    """The float region, with what each of the user's ops became. The `wide` steps get 16 bits."""
    if issubclass(adapter.kind, KernelBackend):
        return region, {}
    wide = wide if adapter.fits_outliers else ()
    region, became = written_norm.joined(region, contents, wide)
    recipes = _chosen(region, adapter, early=True)
    for step in () if adapter.kind.has_norm_kernels else region.steps:
        if step.name in wide and step.base in ops.NORMS and (seen := _of_input(step, stats)):
            form = Form(alone(region, step))
            if result := scaled_norm.rewrite(form, seen):
                recipes[step.name] = _Recipe(form.giving(result), scaled_norm.WHAT)
    region, more = _with_recipes(region, contents, recipes, sample)
    return region, became | more


def _of_input(step: Step, stats: Mapping[str, Stats]) -> Stats | None:
    return stats.get(step.args[0].name) if isinstance(step.args[0], Ref) else None


def rewritten(
    region: Program, contents: Contents, adapter: Adapter, sample: Sample
) -> tuple[Program, dict[str, str]]:
    """The same for a region that has been quantized."""
    backend = adapter.create()
    region, gone = constants.folded(region, contents, backend.folds_weights)
    became = {step.origin or "": constants.WHAT for step in gone if step.base not in ops.QDQ}
    region, idle = lookup.reshaped(region, contents)
    became |= {step.origin or "": lookup.WHAT for step in idle}
    # A backend with passes of its own has chosen its forms already.
    has_passes = isinstance(backend, KernelBackend) or backend.own_steps() - {"after_lowering"}
    if not backend.takes_float or has_passes:
        return region, became
    region, more = _with_recipes(region, contents, _chosen(region, adapter, early=False), sample)
    region, _ = constants.folded(region, contents, backend.folds_weights)
    return siblings.together(region), became | more


def _chosen(region: Program, adapter: Adapter, early: bool) -> dict[str, _Recipe]:
    return {s.name: found for s in region.steps if (found := _recipe(region, s, adapter, early))}


def _with_recipes(
    region: Program, contents: Contents, recipes: dict[str, _Recipe], sample: Sample
) -> tuple[Program, dict[str, str]]:
    if not recipes:
        return region, {}
    if sample:
        _Checking(contents, recipes).run(region.returning(map(Ref, recipes)), sample())
    became = {region.by_name[name].origin or "": each.what for name, each in recipes.items()}
    return pasted(region, {name: each.program for name, each in recipes.items()}), became


def _recipe(region: Program, step: Step, adapter: Adapter, early: bool) -> _Recipe | None:
    if step.base in ops.QDQ or not isinstance(step.value, Spec) or any(step.find(Program)):
        return None
    if (key := (adapter, early, repr(own := alone(region, step)))) not in _recipes:
        _recipes[key] = _best(own, adapter, early)
    return _recipes[key]


def _best(op: Program, adapter: Adapter, early: bool) -> _Recipe | None:
    def left(program: Program) -> float:
        backend = adapter.create()
        if early:
            try:
                program, _ = quantize(program, contents, backend, Hazards(), calibrate_blindly)
            except Exception:
                return math.inf
        return left_over(constants.folded(program, contents, True)[0], contents, backend)

    contents = Contents()
    for rewrite in _EARLY if early else _LATE:
        if result := rewrite.rewrite(form := Form(op)):
            other = form.giving(result)
            if (before := left(op)) and left(other) < before:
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
