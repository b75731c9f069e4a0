"""Each target's share, the delegates, the boundary traffic, and a table of the ops."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from hetq.graph.model import Graph, Node
from hetq.results.result import Placement, Result
from hetq.ui import text
from hetq.ui.canvas.overlays import weight_bytes
from hetq.ui.panels import charts
from hetq.ui.panels.charts import Bar
from hetq.ui.panels.markup import render
from hetq.ui.session.tab import Tab

_PAGE = 50
_MOST_BARS = 24


class Row(NamedTuple):
    order: int
    node: Node
    placement: Placement
    weights: int


class Column(NamedTuple):
    title: str
    key: Callable[[Row], Any]
    numeric: bool = False


COLUMNS: Mapping[str, Column] = {
    "order": Column("#", lambda row: row.order),
    "name": Column("Op", lambda row: row.node.name),
    "module": Column("Module", lambda row: row.node.module),
    "target": Column("Runs on", lambda row: row.placement.actual),
    "macs": Column("MACs", lambda row: row.node.macs, numeric=True),
    "weights": Column("Weights", lambda row: row.weights, numeric=True),
}


def summary(tab: Tab) -> str:
    graph, result = tab.now.graph, tab.result
    if not result:
        return ""
    colours = tab.now.colours()
    rows = [
        Row(order, node, result.nodes[node.name], weight_bytes([node]))
        for order, node in enumerate(graph.ops, 1)
        if len(tab.selection) < 2 or node.name in tab.selection
    ]
    rows.sort(key=COLUMNS[tab.order.column].key, reverse=tab.order.descending)
    size = len(rows) + 1 if tab.read_only else _PAGE
    last = max(len(rows) - 1, 0) // size
    page = min(tab.order.page, last)
    return render(
        "panels/summary",
        tab=tab,
        result=result,
        colours=colours,
        shares=_shares(graph, result, colours),
        delegates=_delegates(result, colours, tab.now.linked),
        traffic=_traffic(result, colours),
        most=_MOST_BARS,
        columns=COLUMNS,
        rows=rows[page * size : (page + 1) * size],
        total=len(rows),
        page=page,
        last=last,
    )


def _shares(graph: Graph, result: Result, colours: Mapping[str, str]) -> str:
    held = defaultdict(list)
    for node in graph.ops:
        held[result.nodes[node.name].actual].append(node)
    amounts = {
        name: (len(held[name]), sum(node.macs for node in held[name]), weight_bytes(held[name]))
        for name in colours
        if name in held
    }
    totals = [sum(column) or 1 for column in zip(*amounts.values(), strict=True)]
    rows = tuple(
        (name, colours[name], tuple(a / total for a, total in zip(row, totals, strict=True)))
        for name, row in amounts.items()
    )
    return charts.shares(("Ops", "MACs", "Weights"), rows)


def _delegates(result: Result, colours: Mapping[str, str], linked: bool) -> str | None:
    bars = []
    for number, delegate in enumerate(result.delegates[:_MOST_BARS], 1):
        ops, colour = len(delegate.nodes), colours[delegate.target]
        note = text.count(ops, "op") + (
            f", {text.size(delegate.nbytes)}" if delegate.nbytes and linked else ""
        )
        bars.append(Bar(f"{number}. {delegate.target}", ops, note, colour, delegate.nodes))
    return charts.ranking(tuple(bars)) if bars else None


def _traffic(result: Result, colours: Mapping[str, str]) -> str | None:
    largest = sorted(result.boundaries, key=lambda boundary: -boundary.nbytes)[:_MOST_BARS]
    bars = tuple(
        Bar(
            f"{each.source} → {each.destination}",
            each.nbytes,
            f"{text.size(each.nbytes)}, {each.kind}",
            colours[each.source],
            (each.tensor, *each.consumers),
        )
        for each in largest
    )
    return charts.ranking(bars) if bars else None
