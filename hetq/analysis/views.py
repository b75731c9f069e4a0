"""The quantized and the Edge graph of a confirmed partition, as people see them."""

from dataclasses import replace

from hetq.analysis.placed import PlacedModel
from hetq.graph.model import Graph, Stage
from hetq.ir import ops
from hetq.ir.describe import describe
from hetq.ir.inlining import inlined
from hetq.ir.program import Program, Ref, Weight
from hetq.link.program import spliced
from hetq.link.splice import step_name


def view(now: PlacedModel, stage: Stage) -> Graph:
    program = spliced(now.model, now.partition.parts, now.ends, stage)
    program = replace(program, outputs=program.outputs[len(now.model.writes) :])
    indices = {step_name(number, call): index for index, (number, call, *_) in enumerate(now.calls)}
    program, calls = inlined(program)
    delegates = {name: indices[call.name] for name, call in calls.items()}
    return describe(_with_weights_folded(program), now.graph, delegates)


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
