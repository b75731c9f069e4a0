"""What lowering left outside the delegates."""

from collections import defaultdict
from collections.abc import Iterator

from hetq.analysis import fixes
from hetq.analysis.placed import PlacedModel
from hetq.ir import ops
from hetq.ir.program import DELEGATE, Program, Step
from hetq.results import remarks
from hetq.results.result import Finding


def missing_kernels(now: PlacedModel) -> Iterator[Finding]:
    groups: dict[str, list[str]] = defaultdict(list)
    for part in now.partition.parts:
        for name, op in part.answer.lowered.kernelless.items() if part.answer.lowered else ():
            if ops.namespace(op) not in now.model.custom:
                groups[op.removeprefix("edge.")].append(name)
    for op, nodes in groups.items():
        yield remarks.no_kernel(now.graph, tuple(nodes), op)


def _edges(now: PlacedModel) -> Iterator[Program]:
    return (part.answer.lowered.edge for part in now.partition.parts if part.answer.lowered)


def _dequantized(edge: Program, step: Step) -> bool:
    """Whether the step reads a dequantized tensor."""
    return any(
        edge.by_name[name].base in ops.DEQUANTIZE for name in step.reads if name in edge.by_name
    )


def quantized_on_portable(now: PlacedModel) -> Iterator[Finding]:
    names = {
        step.origin or "": None
        for edge in _edges(now)
        for step in edge.steps
        if step.op != DELEGATE
        and step.base not in ops.QDQ
        and ops.family(step.base) not in ops.MOVES
        if _dequantized(edge, step) and any(u.base in ops.QUANTIZE for u in edge.users[step.name])
    }
    if nodes := tuple(name for name in names if name in now.requested):
        ours = [name for name in nodes if now.leaders[name] not in now.model.quantized]
        offers = fixes.keep_in_float(now, ours) if ours else ()
        yield remarks.quantized_on_portable(now.graph, nodes, offers)


def dangling_qdq(now: PlacedModel) -> Iterator[Finding]:
    """Those at a region's ends belong to its boundaries."""
    steps = [
        step
        for edge in _edges(now)
        for step in edge.steps
        if step.base in ops.QDQ and step.name not in edge.returned
        if not any(name in edge.inputs for name in step.reads)
    ]
    if nodes := tuple(dict.fromkeys(s.origin or "" for s in steps if s.origin in now.requested)):
        yield remarks.dangling_qdq(now.graph, nodes, len(steps))
