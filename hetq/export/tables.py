"""A result as CSV."""

import csv
import io
from collections.abc import Iterable, Iterator, Sequence

from hetq.results.result import Result


def placement_csv(result: Result) -> str:
    header = ("node", "module", "op", "requested", "actual", "delegate", "reason")
    return _csv(
        header,
        (
            (n.name, n.module, n.op, n.requested, n.actual, n.delegate, n.reason)
            for n in result.nodes.values()
        ),
    )


def qparams_csv(result: Result) -> str:
    """A row for each scale: one for a tensor, or one for each of its channels or blocks."""

    def rows() -> Iterator[Sequence[object]]:
        for node in result.nodes.values():
            operands = [("input", name, grid) for name, grid in node.input_qparams.items()]
            operands += [("output", node.name, node.qparams)] if node.qparams else []
            for role, tensor, grid in operands:
                start = node.name, node.module, node.actual, role, tensor, grid.dtype
                block = "x".join(map(str, grid.block or ()))
                for channel, scale in enumerate(grid.scales or [None]):
                    zero = (
                        grid.zero_points[channel % len(grid.zero_points)]
                        if grid.zero_points
                        else None
                    )
                    place = grid.axis, None if grid.axis is None else channel
                    yield *start, grid.qmin, grid.qmax, *place, scale, zero, block

    header = ("node", "module", "target", "role", "tensor", "dtype", "qmin", "qmax")
    return _csv((*header, "axis", "channel", "scale", "zero_point", "block"), rows())


def _csv(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    text = io.StringIO()
    csv.writer(text).writerows([header, *(map(_inert, row) for row in rows)])
    return text.getvalue()


def _inert(cell: object) -> object:
    """A spreadsheet runs text that begins like a formula, unless an apostrophe comes first."""
    formula = isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{cell}" if formula else cell
