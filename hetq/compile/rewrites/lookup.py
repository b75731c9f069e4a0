"""A lookup by constant indices that takes each value once, in order, is a reshape.

    mask[rows, columns]  ->  reshape(mask, [1, 1, 1, length])

That is how the transformers library gives a padding mask its axes. Hexagon has no such lookup.
"""

import math
from dataclasses import replace

import torch

from hetq.ir.program import Program, Spec, Step, Weight, is_float
from hetq.ir.tensors import Contents

WHAT = "it looks up each value once, in order, so it is written as a reshape"


def reshaped(program: Program, contents: Contents) -> tuple[Program, list[Step]]:
    """With the steps that were changed."""

    def reshape(step: Step) -> Step:
        args = step.args[0], list(step.value.shape)
        return replace(step, op="aten.reshape.default", args=args, parameters=())

    found = {step.name: reshape(step) for step in program.steps if _idle(step, program, contents)}
    if not found:
        return program, []
    steps = tuple(found.get(step.name, step) for step in program.steps)
    return replace(program, steps=steps), list(found.values())


def _idle(step: Step, program: Program, contents: Contents) -> bool:
    """A float tensor is left alone, as its quantizer has seen the lookup."""
    if step.op != "aten.index.Tensor" or is_float(step.value) or len(step.reads) != 1:
        return False
    source, indices = program.values[step.reads[0]], step.args[1]
    if not (isinstance(source, Spec) and all(isinstance(index, Weight) for index in indices)):
        return False
    if not all(isinstance(size, int) for size in (*source.shape, *step.value.shape)):
        return False
    places = torch.arange(math.prod(source.shape))
    taken = places.reshape(source.shape)[tuple(contents[index.key] for index in indices)]
    return torch.equal(taken.flatten(), places)
