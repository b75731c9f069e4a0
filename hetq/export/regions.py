"""Regions as `.pt2` files, for a script or a reproducer. These run in a worker."""

import io
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from hetq.compile.job import Lower
from hetq.compile.ports import with_handoff
from hetq.ir.materialize import Materializer
from hetq.ir.program import Program
from hetq.ir.tensors import Contents
from hetq.trees import leaves


def quantized(job: Lower, contents: Contents) -> Program:
    """What the job shows its partitioner. A lowering keeps only the form that is simulated."""
    from hetq.compile.prepare import prepare_region

    source = job.stored.model.region(job.region.units)
    program, *_ = prepare_region(job, source, contents, job.region.adapter.create())
    return with_handoff(program, source.returned, job.region.handoff)


def with_sizes(program: Program) -> Program:
    """A `.pt2` keeps a size's example only if some input has just that size, and not a multiple.

    So each other size becomes an input at the end, which nothing reads.
    """
    values = leaves(list(program.inputs.values()))
    sizes = {size for value in values for size in getattr(value, "shape", [value])}
    symbols = {symbol for size in sizes for symbol in getattr(size, "free_symbols", ())}
    lacking = sorted(symbols - sizes, key=str)
    return replace(program, inputs={**program.inputs, **{f"size_{s}": s for s in lacking}})


def pt2(program: Program, contents: Contents, *signature: Any) -> bytes:
    """`signature` is as for `Materializer.exported`."""
    from hetq.compile.flow import name_weights_as_tracing_does

    exported = Materializer(program, contents).exported(*signature)
    if not signature:
        name_weights_as_tracing_does(exported)
    # A size that depends on the data has a new symbol in this graph, and loading needs its range.
    exported.range_constraints.update(_ranges(exported.graph))
    torch.export.save(exported, file := io.BytesIO())
    return file.getvalue()


def _ranges(graph: torch.fx.Graph) -> Iterator[tuple[Any, Any]]:
    for value in leaves([node.meta.get("val") for node in graph.nodes]):
        for size in getattr(value, "shape", [value]):
            if isinstance(size, torch.SymInt) and size.node.shape_env:
                known = size.node.shape_env.var_to_range
                yield from ((symbol, known[symbol]) for symbol in size.node.expr.free_symbols)
