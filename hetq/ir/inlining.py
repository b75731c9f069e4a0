"""Putting what a delegate call stands for in its place."""

from collections.abc import Callable
from dataclasses import replace
from importlib import import_module
from typing import Any

from hetq.ir.program import DELEGATE, GETITEM, Compiled, Program, Ref, Step
from hetq.trees import map_leaves


def kernels_of(compiled: Compiled) -> Program | None:
    """What takes the call's place in the `.pte`, for a backend that has no delegate."""
    if not compiled.kernels:
        return None
    import_module(compiled.kernels.library)
    return compiled.kernels.program


def inlined(
    program: Program, inside: Callable[[Compiled], Program | None] = lambda compiled: compiled.body
) -> tuple[Program, dict[str, Step]]:
    """The program with each call opened that has an inside, and for each new step its call."""
    held: dict[str, Any] = {}
    steps, calls = list[Step](), {}

    def outer(ref: Ref) -> Any:
        return held.get(ref.name, ref)

    for step in program.steps:
        step = step.mapped(Ref, outer) if held else step
        if step.op == DELEGATE and (body := inside(step.args[0])):
            local = dict(zip(map(Ref, body.inputs), step.args[1:], strict=True))
            for part in body.steps:
                local[Ref(part.name)] = Ref(name := f"{step.name}_{part.name}")
                steps.append(replace(part.mapped(Ref, local.__getitem__), name=name))
                calls[name] = step
            held[step.name] = map_leaves(body.outputs, Ref, local.__getitem__)
        elif step.op == GETITEM and isinstance(step.args[0], tuple):
            held[step.name] = step.args[0][step.args[1]]
        else:
            steps.append(step)
    outputs = map_leaves(program.outputs, Ref, outer)
    return replace(program, steps=tuple(steps), outputs=outputs), calls
