"""The quantized and the Edge graph of a confirmed partition, as people see them."""

from dataclasses import replace

from hetq.analysis.placed import PlacedModel
from hetq.graph.model import Graph, Stage
from hetq.ir import ops
from hetq.ir.describe import describe
from hetq.ir.program import DELEGATE, GETITEM, Program, Ref, Step, Weight, map_leaves
from hetq.link.splice import splice, step_name


def view(now: PlacedModel, stage: Stage) -> Graph:
    parts = [
        (lowered.edge if stage == "edge" else lowered.quantized, lowered.gives)
        for part in now.partition.parts
        if (lowered := part.answer.lowered)
    ]
    program = splice(now.model, parts, now.ends)
    program = replace(program, outputs=program.outputs[len(now.model.writes) :])
    indices = {step_name(number, call): index for index, (number, call, *_) in enumerate(now.calls)}
    program, delegates = opened(program, indices)
    return describe(_with_weights_folded(program), now.graph, delegates)


def opened(program: Program, indices: dict[str, int]) -> tuple[Program, dict[str, int]]:
    """Each delegate's ops in place of its call, and the delegate's index for each of them."""
    held: dict[str, object] = {name: Ref(name) for name in program.inputs}
    steps, delegates = list[Step](), {}
    for step in program.steps:
        outer = step.mapped(Ref, lambda ref: held.get(ref.name, ref))
        if step.op == DELEGATE:
            body: Program = step.args[0].body
            prefix = f"d{indices[step.name]}_"
            inner = dict(zip(body.inputs, outer.args[1:], strict=True))
            inner |= {part.name: Ref(prefix + part.name) for part in body.steps}

            def local(ref: Ref, inner: dict[str, object] = inner) -> object:
                return inner[ref.name]

            for part in body.steps:
                steps.append(replace(part.mapped(Ref, local), name=prefix + part.name))
                delegates[steps[-1].name] = indices[step.name]
            held[step.name] = map_leaves(body.outputs, Ref, local)
        elif step.op == GETITEM and isinstance(outer.args[0], tuple):
            held[step.name] = outer.args[0][step.args[1]]
        else:
            steps.append(outer)
    outputs = map_leaves(program.outputs, Ref, lambda ref: held.get(ref.name, ref))
    return replace(program, steps=tuple(steps), outputs=outputs), delegates


def _with_weights_folded(program: Program) -> Program:
    """A dequantized weight shows as the integer weight of the op that reads it."""
    weights = {
        step.name: step.args[0]
        for step in program.steps
        if step.base in ops.DEQUANTIZE and isinstance(step.args[0], Weight)
        if step.name not in program.returned
    }
    steps = (
        s.mapped(Ref, lambda r: weights.get(r.name, r))
        for s in program.steps
        if s.name not in weights
    )
    return replace(program, steps=tuple(steps))
