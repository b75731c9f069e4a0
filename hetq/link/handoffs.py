"""Which tensors pass between regions as integers, and on which grid."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

from hetq.compile.ports import given_as, same_grid, taken_as
from hetq.graph.model import QParams
from hetq.ir.float_model import FloatModel
from hetq.partition.answers import Handoff, Lowered
from hetq.partition.settle import Part
from hetq.plan import Plan


@dataclass(frozen=True)
class Handoffs:
    parts: Sequence[Handoff]
    ends: Mapping[str, QParams]
    """The model's own inputs and outputs that are integers."""


def plan_handoffs(
    model: FloatModel, plan: Plan, parts: Sequence[Part], refused: Collection[str] = ()
) -> Handoffs:
    """The cheapest hand-offs that are right. Every part has been lowered with float at its ends."""
    lowered = [part.answer.lowered for part in parts if part.answer.lowered]
    for part, region in zip(parts, lowered, strict=True):
        if not part.region.adapter.create().passes_integers:
            refused = {*refused, *region.quantized.inputs, *region.gives}
        elif part.region.widened:
            refused = {*refused, *_held_in_int32(region)}

    def mode(tensor: str) -> str:
        if tensor in plan.feedback and tensor in model.inputs:
            return "auto"
        step = model.program.by_name.get(tensor)
        return plan.boundaries.get(step.origin or "", plan.handoff) if step else "requantize"

    grids = {
        tensor: grid
        for region in lowered
        for position, tensor in enumerate(region.gives)
        if tensor not in refused and (grid := given_as(region.quantized, position))
    }
    ends = _ends(model, lowered, grids, refused) if plan.quantized_io else {}
    ends = _with_feedback(model, ends, plan.feedback)
    grids |= ends
    takes = [
        {
            tensor: grids[tensor]
            for tensor in region.quantized.inputs
            if tensor in grids and mode(tensor) != "float" and taken_as(region.quantized, tensor)
        }
        for region in lowered
    ]
    as_integers = set(ends).union(*takes)
    written = {getattr(out, "name", None) for out in model.program.outputs[: len(model.writes)]}
    as_floats = written | set(model.program.returned) - set(ends)
    for region, taken in zip(lowered, takes, strict=True):
        as_floats |= region.quantized.inputs.keys() - taken
    return Handoffs(
        [
            Handoff(
                tuple(taken.items()),
                tuple(t for t, grid in taken.items() if _adopts(part, region, t, grid, mode(t))),
                tuple(tensor for tensor in region.gives if tensor in as_integers),
                tuple(tensor for tensor in region.gives if tensor in as_integers - as_floats),
            )
            for part, region, taken in zip(parts, lowered, takes, strict=True)
        ],
        ends,
    )


def _held_in_int32(region: Lowered) -> Iterator[str]:
    """The ends with 16-bit values that the program would hold in another type than the NPU."""
    program = region.quantized
    ends = [(tensor, taken_as(program, tensor)) for tensor in program.inputs]
    ends += [(tensor, given_as(program, place)) for place, tensor in enumerate(region.gives)]
    return (tensor for tensor, grid in ends if grid and grid.dtype == "int32")


def _ends(
    model: FloatModel,
    lowered: Sequence[Lowered],
    grids: Mapping[str, QParams],
    refused: Collection[str],
) -> dict[str, QParams]:
    program = model.program
    returned = (getattr(output, "name", "") for output in model.outputs)
    ends = {tensor: grids[tensor] for tensor in returned if tensor in grids}
    for name in program.inputs.keys() - {*model.state, *model.writes, *program.returned, *refused}:
        wanted = [taken_as(r.quantized, name) for r in lowered if name in r.quantized.inputs]
        if wanted and wanted[0] and all(wanted):
            ends[name] = wanted[0]
    return ends


def _with_feedback(
    model: FloatModel, ends: Mapping[str, QParams], feedback: Mapping[str, int]
) -> dict[str, QParams]:
    """An input that is fed back takes its output's grid. If either is float, both are."""
    fed = {name: getattr(model.outputs[at], "name", "") for name, at in feedback.items()}
    floats = {output for name, output in fed.items() if name not in ends}
    sources = {tensor: fed.get(tensor, tensor) for tensor in ends}
    return {t: ends[s] for t, s in sources.items() if s in ends and s not in floats}


def cannot_adopt(part: Part, own: QParams, given: QParams) -> str | None:
    """Why a region cannot take the producer's grid in place of its own."""
    if own.dtype != given.dtype:
        return f"{part.target} takes {own.dtype}, and is given {given.dtype}"
    if not part.region.adapter.kind.takes_any_grid:
        return f"the backend of {part.target} works only with scales of its own choosing"
    if own.zero_points == (0,) and given.zero_points != (0,):
        return f"{part.target} needs a zero point of 0, and is given {given.zero_points[0]}"
    return None


def _adopts(part: Part, region: Lowered, tensor: str, given: QParams, mode: str) -> bool:
    """Whether the region should be quantized again, with the producer's grid for this input."""
    own = taken_as(region.quantized, tensor)
    assert own
    if same_grid(own, given) or mode == "requantize" or cannot_adopt(part, own, given):
        return False
    # The values lie on the producer's grid already, so adopting it loses nothing. But a grid that
    # other tensors share has to hold those too.
    uses = Counter(s.qparams for s in region.quantized.steps if s.base == "quantize_per_tensor")
    alone = uses[own] == len(region.quantized.users[tensor])
    (low, high), (own_low, own_high) = given.range, own.range
    covers = low <= 0.99 * own_low and high >= 0.99 * own_high
    return mode == "direct" or alone or (covers and given.scales[0] <= 1.05 * own.scales[0])
