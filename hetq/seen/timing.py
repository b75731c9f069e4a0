"""An ETDump laid over a program that hetq did not build."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Sequence
from statistics import median
from typing import TYPE_CHECKING

from hetq.analysis.cost import Trace
from hetq.errors import InputError
from hetq.graph.folding import QDQ
from hetq.plan import PORTABLE
from hetq.results.costs import Costs, Figure, Span, SpanKind
from hetq.upstream.etdump import Instruction, runs

if TYPE_CHECKING:
    from hetq.seen.values import Method, Seen

_NANOSECONDS = 1000.0


def costs(seen: Seen, etdump: str | os.PathLike[str] | bytes, mhz: float | None) -> Costs:
    """Each call has its median over the inferences of the chosen method."""
    method, edge = seen.method, seen.view("edge")
    if not (edge and method.calls):
        raise InputError("An ETDump can be laid over a .pte or an ETRecord. Open one of those.")
    trace = Trace.read(etdump, _NANOSECONDS if mhz is None else mhz)
    if not (recorded := runs(trace.etdump)):
        raise InputError("The ETDump has no timed inference. Record it with profiling on.")
    if not (own := [run for run in recorded if _fits(run, method, seen.kind == "program")]):
        raise InputError(
            f"The ETDump is not of the method {method.name} of {seen.name}: its calls are others. "
            "Record one from this program."
        )
    ticks = [Counter[int]() for _ in own]
    for spent, run in zip(ticks, own, strict=True):
        for each in run:
            spent[each.number] += each.ticks
    spans = []
    for region, (number, call) in enumerate(sorted(method.calls.items())):
        if not (nodes := [edge.nodes[name] for name in call.nodes]):
            continue
        ops = tuple(node.name for node in nodes if node.kind not in QDQ)
        index = nodes[0].delegate
        kind: SpanKind = "delegate" if index is not None else "portable" if ops else "conversion"
        target = PORTABLE if index is None else method.result.delegates[index].target
        seconds = median(spent[number] for spent in ticks) / trace.mhz / 1e6
        tensor = nodes[0].origin if kind == "conversion" else None
        nbytes = sum(each.nbytes for node in nodes for each in node.outputs)
        figure = Figure(seconds, "measured in the ETDump")
        spans.append(Span(kind, region, target, ops, tensor, nbytes, None, figure))
    return Costs(tuple(spans), ())


def _fits(run: Sequence[Instruction], method: Method, whole: bool) -> bool:
    """An ETDump does not name its program. An ETRecord knows neither all calls nor any kernel."""
    for each in run:
        if (call := method.calls.get(each.number)) is None:
            if whole or each.kernel is None:
                return False
        elif (each.kernel is None) != (call.kernel is None) or (
            each.kernel and call.kernel and each.kernel.split(".")[0] != call.kernel
        ):
            return False
    return bool(method.branches or {each.number for each in run} >= method.calls.keys())
