"""The ends of a region's program: how they are quantized, and making them integers."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import fx

from hetq.graph.model import QParams
from hetq.ir.program import Program, Ref, Step
from hetq.partition.answers import Handoff, Lowered
from hetq.trees import map_leaves


def integer_name(tensor: str) -> str:
    """A tensor may leave a region twice, as integers and as floats."""
    return f"{tensor}__int"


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
    """Backends differ on whether they use the lowest integer, which changes no other."""
    return replace(one, qmin=other.qmin) == other and abs(one.qmin - other.qmin) <= 1


def is_exposed(region: Lowered, handoff: Handoff) -> bool:
    """Whether the q/dq steps to remove are all outside the delegates, and none is to be added."""
    edge = region.edge
    return all(given_as(edge, region.gives.index(tensor)) for tensor in handoff.gives) and all(
        (own := taken_as(edge, tensor)) and same_grid(own, given) for tensor, given in handoff.takes
    )


def output_names(tensors: Sequence[str], handoff: Handoff) -> tuple[str, ...]:
    floats = (tensor for tensor in tensors if tensor not in handoff.only_as_integers)
    return (*floats, *map(integer_name, handoff.gives))


def with_handoff(program: Program, tensors: Sequence[str], handoff: Handoff) -> Program:
    """The program with integer inputs, and outputs as `output_names` lists them."""
    if handoff == Handoff():
        return program
    takes, added, moved = dict(handoff.takes), [], dict[str, str]()
    for tensor, given in takes.items():
        own = taken_as(program, tensor)
        if own and same_grid(own, given):
            moved |= {step.name: integer_name(tensor) for step in program.users[tensor]}
        else:
            added.append(_dequantize(program, tensor, given))
            moved[tensor] = added[-1].name

    def redirected(ref: Ref) -> Ref:
        return Ref(moved.get(ref.name, ref.name))

    inputs = {}
    for name, value in program.inputs.items():
        if name in takes:
            inputs[integer_name(name)] = replace(value, dtype=getattr(torch, takes[name].dtype))
        else:
            inputs[name] = value
    steps = {step.name: step.mapped(Ref, redirected) for step in program.steps}
    results = dict(zip(tensors, map_leaves(program.outputs, Ref, redirected), strict=True))
    results |= {integer_name(t): steps[results[t].name].args[0] for t in handoff.gives}
    rewired = replace(program, inputs=inputs, steps=(*added, *steps.values()))
    return rewired.returning(results[name] for name in output_names(tensors, handoff))


def _dequantize(program: Program, tensor: str, given: QParams) -> Step:
    """With the quantize step that follows, it is one rescale."""
    quantize = program.users[tensor][0]
    grid = (given.scales[0], given.zero_points[0], given.qmin, given.qmax)
    return replace(
        quantize,
        name=f"{tensor}_rescale",
        op=quantize.op.replace(".quantize_per", ".dequantize_per"),
        args=(Ref(integer_name(tensor)), *grid, getattr(torch, given.dtype)),
        kwargs={},
        value=program.inputs[tensor],
        qparams=given,
    )


def adopt_grids(prepared: fx.GraphModule, region: Program, handoff: Handoff) -> None:
    """Makes the observers of the adopted inputs answer with their producers' qparams."""
    placeholders = dict(
        zip(region.inputs, prepared.graph.find_nodes(op="placeholder"), strict=True)
    )
    for tensor, given in handoff.takes:
        qparams = torch.tensor(given.scales), torch.tensor(given.zero_points)
        for user in placeholders[tensor].users if tensor in handoff.adopts else ():
            observer = prepared.get_submodule(user.target)
            observer.calculate_qparams = lambda qparams=qparams: qparams  # type: ignore[assignment]
