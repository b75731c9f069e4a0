"""A mask's constant is raised to -255, which 16 bits can hold beside the scores.

    softmax(masked_fill(scores, hide, -inf))  ->  softmax(where(hide, -255, scores))

Only a row that is wholly masked gives other values.
"""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

import torch

from hetq.calibrate.guards.masks import ATTENTION
from hetq.ir import ops
from hetq.ir.ops import HIDDEN
from hetq.ir.program import Program, Ref, Step, Weight, is_float
from hetq.ir.tensors import Contents
from hetq.trees import map_leaves

WHAT = f"its mask is written as {HIDDEN:.0f}, which 16 bits can hold"


def raised(
    region: Program, contents: Contents, masking: Collection[str]
) -> tuple[Program, dict[str, str]]:
    """With what each of the user's ops became."""
    found = {s.name: _raised(s, contents) for s in region.steps if s.name in masking}
    changed = {name: step for name, step in found.items() if step != region.by_name[name]}
    steps = tuple(changed.get(step.name, step) for step in region.steps)
    return replace(region, steps=steps), {step.origin or "": WHAT for step in changed.values()}


def _raised(step: Step, contents: Contents) -> Step:
    def constant(leaf: Any) -> Any:
        if not isinstance(leaf, Weight):
            return HIDDEN if leaf < HIDDEN else leaf
        operand = step.base == ATTENTION and leaf in step.args[:3]
        if operand or not (is_float(leaf.spec) and (contents[leaf.key] < HIDDEN).any()):
            return leaf
        return contents.add(contents[leaf.key].detach().clamp(min=HIDDEN), leaf.name)

    def tensor(operand: Any) -> Any:
        known = isinstance(operand, (Ref, Weight))
        return operand if known else contents.add(torch.tensor(float(operand)), "mask")

    family = ops.family(step.base)
    # The numbers of an op that moves are sizes and indices.
    kinds = (Weight,) if family in ops.MOVES | {"triu", "tril"} else (Weight, float, int)
    args, kwargs = map_leaves((step.args, step.kwargs), kinds, constant)
    if family == "masked_fill":
        args = args[1], args[2], args[0]
    elif family != "where":
        return replace(step, args=args, kwargs=kwargs)
    # Arm leaves the number in either form in float.
    args = args[0], *map(tensor, args[1:])
    return replace(step, op="aten.where.self", args=args, kwargs={}, parameters=())
