"""Masks whose constant only ever reaches a softmax, so that any low value would do for it."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass

import torch

from hetq.calibrate.guards.flow import CASTS, downstream, upstream
from hetq.ir import ops
from hetq.ir.program import Program, Ref, Step, Weight, is_float
from hetq.ir.tensors import Contents
from hetq.trees import leaves

MASKING = -30.0
"""A constant below this, on its way to a softmax or a maximum, is there to switch scores off."""
ATTENTION = "scaled_dot_product_attention"
PASSING = ops.MOVES | CASTS | {"add", "where", "masked_fill", "triu", "tril", "cat", "repeat"}
"""Ops that leave a hidden score hidden."""
_FILLS = {"where", "masked_fill", "full", "full_like", "new_full", "scalar_tensor"}


@dataclass(frozen=True)
class Masks:
    hiding: Collection[str] = ()
    """The steps that hold such a constant, the inputs that are masks, and what passes them on."""
    flags: Collection[str] = ()
    """The steps that make the 0s and 1s by which one is multiplied."""


def masks_of(program: Program, contents: Contents) -> Masks:
    harmless = set[str]()
    for name, value in reversed([*program.values.items()]):
        users = program.users[name]
        ends = (_absorbs(u, name) or (_passes(u) and u.name in harmless) for u in users)
        if is_float(value) and value.dtype == torch.float32 and all(ends):
            harmless |= {name} - {*program.returned}
    steps = (step for step in program.steps if step.name in harmless)
    sources = [s for s in steps if any(n <= MASKING for n in _constants(s, program, contents))]
    flags = {name for step in sources for name in _flags(step, program) or ()}
    given = harmless & program.inputs.keys() & _making_attention_masks(program)
    return Masks(downstream(program, [*given, *(step.name for step in sources)], _passes), flags)


def _making_attention_masks(program: Program) -> set[str]:
    masks = (step.arguments.get("attn_mask") for step in program.steps if step.base == ATTENTION)
    names = {mask.name for mask in masks if isinstance(mask, Ref)}
    passed_on = (name for name in names & program.by_name.keys() if _passes(program.by_name[name]))
    return names | upstream(program, passed_on, _passes)


def _passes(step: Step) -> bool:
    return ops.family(step.base) in PASSING and "alpha" not in step.kwargs


def _absorbs(user: Step, name: str) -> bool:
    if user.base == ATTENTION:
        return Ref(name) not in user.args[:3]
    return user.base in ("softmax", "_softmax", "_safe_softmax")


def _constants(step: Step, program: Program, contents: Contents) -> Iterator[float]:
    scales_flags = _flags(step, program) is not None
    for leaf in leaves((step.args, step.kwargs)):
        if isinstance(leaf, Weight) and is_float(leaf.spec) and contents[leaf.key].numel():
            if scales_flags or _passes(step):
                yield float(contents[leaf.key].detach().min())
        elif isinstance(leaf, (int, float)) and (scales_flags or ops.family(step.base) in _FILLS):
            yield leaf


def _flags(step: Step, program: Program) -> list[str] | None:
    """For `(1 - mask.float()) * c`, the steps before the product.

    None if it multiplies anything else, since `c` may then be a softmax's temperature.
    """
    if ops.family(step.base) != "mul" or len(step.reads) != 1:
        return None
    chain = [step.reads[0]]
    while is_float(program.values[chain[-1]]):
        maker = program.by_name.get(chain[-1])
        if not maker or len(maker.reads) != 1 or any(maker.find(Weight)):
            return None
        flips = maker.base in ("sub", "rsub") and maker.args[1:] == (1,) and not maker.kwargs
        if not (flips or ops.family(maker.base) in ops.MOVES | CASTS):
            return None
        chain.append(maker.reads[0])
    return chain[:-1]
