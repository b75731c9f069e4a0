"""Passing integers between regions, where each would otherwise convert to float and back."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch

from hetq.graph.model import QParams
from hetq.ir.program import Program, Ref, Step
from hetq.lowering.values import Handoff, Lowered


def taken_as(program: Program, tensor: str) -> QParams | None:
    """The qparams that an input is quantized to, if nothing reads it in any other way."""
    uses = {_static(step, "quantize_per_tensor") for step in program.users[tensor]}
    return uses.pop() if len(uses) == 1 and tensor not in program.returned else None


def given_as(program: Program, position: int) -> QParams | None:
    """The qparams that an output is dequantized from."""
    step = program.by_name.get(getattr(program.outputs[position], "name", ""))
    return _static(step, "dequantize_per_tensor") if step else None


def _static(step: Step, base: str) -> QParams | None:
    return step.qparams if step.base == base and step.op.endswith(".default") else None


def same_grid(one: QParams, other: QParams) -> bool:
    return replace(one, qmin=other.qmin) == other and abs(one.qmin - other.qmin) <= 1


def plan_handoffs(regions: Sequence[Lowered], kept_float: Sequence[str]) -> list[Handoff]:
    """A tensor passes as integers if it is made so, and every region that reads it quantizes it."""
    given = {
        tensor: qparams
        for region in regions
        for position, tensor in enumerate(region.gives)
        if tensor not in kept_float and (qparams := given_as(region.quantized, position))
    }
    for region in regions:
        for tensor in region.quantized.inputs:
            if tensor in given and not taken_as(region.quantized, tensor):
                del given[tensor]
    return [
        Handoff(
            tuple((tensor, given[tensor]) for tensor in region.quantized.inputs if tensor in given),
            tuple(tensor for tensor in region.gives if tensor in given),
        )
        for region in regions
    ]


def is_exposed(region: Lowered, handoff: Handoff) -> bool:
    """Whether the q/dq steps to remove are all outside the delegates, and none is to be added."""
    edge = region.edge
    return all(given_as(edge, region.gives.index(tensor)) for tensor in handoff.gives) and all(
        (own := taken_as(edge, tensor)) and same_grid(own, given) for tensor, given in handoff.takes
    )


def with_handoff(program: Program, outputs: Sequence[str], handoff: Handoff) -> Program:
    """The program with integer inputs and outputs. `outputs` names its outputs' tensors."""
    if handoff == Handoff():
        return program
    inputs, added = dict(program.inputs), []
    moved: dict[str, str] = {}
    for tensor, given in handoff.takes:
        inputs[tensor] = replace(inputs[tensor], dtype=getattr(torch, given.dtype))
        own = taken_as(program, tensor)
        if own and same_grid(own, given):
            moved |= {step.name: tensor for step in program.users[tensor]}
        else:
            added.append(_dequantize(program, tensor, given))
            moved[tensor] = added[-1].name
    steps = [step.mapped(Ref, lambda ref: _moved(ref, moved)) for step in program.steps]
    by_name = {step.name: step for step in steps}
    results = [
        by_name[output.name].args[0] if tensor in handoff.gives else output
        for tensor, output in zip(outputs, program.outputs, strict=True)
    ]
    return replace(program, inputs=inputs, steps=(*added, *steps)).returning(results)


def _moved(ref: Ref, moved: Mapping[str, str]) -> Ref:
    return Ref(moved.get(ref.name, ref.name))


def _dequantize(program: Program, tensor: str, given: QParams) -> Step:
    """With the quantize step that follows, it is one rescale."""
    quantize = program.users[tensor][0]
    grid = (given.scales[0], given.zero_points[0], given.qmin, given.qmax)
    return replace(
        quantize,
        name=f"{tensor}_rescale",
        op=quantize.op.replace(".quantize_per", ".dequantize_per"),
        args=(Ref(tensor), *grid, getattr(torch, given.dtype)),
        kwargs={},
        value=program.inputs[tensor],
        qparams=given,
    )
