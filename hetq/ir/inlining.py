"""Putting a backend's kernels in place of the calls that stand for them."""

from dataclasses import replace
from importlib import import_module
from typing import Any

from hetq.ir.program import DELEGATE, GETITEM, Program, Ref, Step, map_leaves


def inlined(program: Program) -> tuple[Program, dict[str, Step]]:
    """The program with each run of kernels opened, and for each kernel the call that held it."""
    held: dict[str, Any] = {}
    steps, calls = list[Step](), {}

    def outer(ref: Ref) -> Any:
        return held.get(ref.name, ref)

    for step in program.steps:
        step = step.mapped(Ref, outer) if held else step
        if step.op == DELEGATE and (kernels := step.args[0].kernels):
            import_module(kernels.library)
            run: Program = kernels.program
            local = dict(zip(run.inputs, step.args[1:], strict=True))
            local |= {kernel.name: Ref(f"{step.name}_{kernel.name}") for kernel in run.steps}

            def inner(ref: Ref, local: dict[str, Any] = local) -> Any:
                return local[ref.name]

            for kernel in run.steps:
                steps.append(replace(kernel.mapped(Ref, inner), name=local[kernel.name].name))
                calls[steps[-1].name] = step
            held[step.name] = map_leaves(run.outputs, Ref, inner)
        elif step.op == GETITEM and isinstance(step.args[0], tuple):
            held[step.name] = step.args[0][step.args[1]]
        else:
            steps.append(step)
    outputs = map_leaves(program.outputs, Ref, outer)
    return replace(program, steps=tuple(steps), outputs=outputs), calls
