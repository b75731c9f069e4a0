"""All about what is selected: one node, many ops, or with nothing selected the model."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

from hetq.graph.bodies import SEPARATOR
from hetq.graph.model import Graph, Node, QParams, Tensor
from hetq.ui import text
from hetq.ui.panels import charts
from hetq.ui.panels.markup import render
from hetq.ui.session.tab import Tab
from hetq.ui.session.totals import Totals


class Operand(NamedTuple):
    name: str
    tensor: Tensor | None
    qparams: QParams | None
    is_node: bool = False


class Reason(NamedTuple):
    ops: str
    nodes: list[str]
    text: str


def inspector(tab: Tab) -> str:
    graph = tab.now.graph
    colours = tab.now.colours()
    common = {"tab": tab, "result": tab.result, "colours": colours}
    if tab.focus or len(tab.selection) == 1:
        node = tab.focus[1] if tab.focus else graph.nodes[next(iter(tab.selection))]
        final = tab.now.linked and not (tab.focus and tab.focus[0].stale)
        facts = _node(tab, graph, node) | (_in_body(tab, node) if SEPARATOR in node.name else {})
        return render("panels/node", charts=charts, final=final, **common, **facts)
    selected = [graph.nodes[name] for name in tab.selected_ops]
    totals = Totals(selected, tab.result) if tab.selection else tab.totals
    return render(
        "panels/ops",
        ops=totals.ops,
        rescales=tab.rescales(tab.selection) if _is_about_delegates(tab) else [],
        macs=totals.macs,
        weights=totals.weights,
        targets=totals.targets.most_common(),
        operators=Counter(text.op_name(node.op) for node in selected).most_common(6),
        reasons=group_reasons(graph, totals.moved),
        **common,
    )


def _is_about_delegates(tab: Tab) -> bool:
    """Otherwise a long list of rescales would bury what is needed for placing."""
    delegates = tab.result.delegates if tab.result else ()
    whole = any(tab.selection == set(delegate.nodes) for delegate in delegates)
    return whole or any(pane.stage == "edge" for pane in tab.panes)


def group_reasons(graph: Graph, reasons: Mapping[str, str]) -> list[Reason]:
    """Ops of one kind with the same reason together, the most first."""
    groups = defaultdict(list)
    for name, reason in reasons.items():
        groups[text.op_name(graph.nodes[name].op), reason].append(name)
    rows = [Reason(op, nodes, reason) for (op, reason), nodes in groups.items()]
    return sorted(rows, key=lambda row: -len(row.nodes))


def _node(tab: Tab, graph: Graph, node: Node) -> dict[str, Any]:
    """A node of another view shows its own op and tensors, and its origin's placement."""
    origin = graph.nodes.get((node.origin or node.name) if tab.focus else node.name)
    project, result = tab.now.project, tab.result
    placed = node.kind == "op" or not tab.focus
    placement = result.nodes.get(origin.name) if result and origin and placed else None
    name = origin.name if origin else None
    boundaries = [
        boundary
        for boundary in (result.boundaries if result else ())
        if name == boundary.tensor or name in boundary.consumers
    ]
    known = {each.tensor: each.destination_qparams for each in boundaries if name in each.consumers}
    known |= placement.input_qparams if placement else {}
    reader = origin if origin and node.kind == "op" else node
    makers = (graph.nodes[name] for name in reader.inputs if name in graph.nodes)
    known |= {each.name: each.qparams for each in makers if each.kind == "dequantize"}
    inputs = [
        Operand(name, next(iter(graph.nodes[name].outputs), None), known.get(name), is_node=True)
        for name in reader.inputs
        if name in graph.nodes
    ]
    inputs += [Operand(weight.name, weight, known.get(weight.name)) for weight in reader.weights]
    qparams = node.qparams or (placement.qparams if placement else None)
    return {
        "node": node,
        "origin": origin,
        "placement": placement,
        "guests": sorted(tab.selection - {name}) if tab.focus else [],
        "in_body": False,
        "inputs": inputs,
        "outputs": [Operand(tensor.name, tensor, qparams) for tensor in node.outputs],
        "qparams": qparams,
        "histogram": project.histogram(name) if project and name and not tab.read_only else None,
        "rescales": tab.rescales([name] if name else []),
        "boundaries": boundaries,
    }


def _in_body(tab: Tab, node: Node) -> dict[str, Any]:
    """An op of a body has operands of its own. All else is known only of the op that runs it."""
    nodes = tab.focus[0].view.tree.graph.nodes if tab.focus and tab.focus[0].view else {}
    makers = (nodes[name] for name in node.inputs if name in nodes)
    inputs = [
        Operand(each.name.rpartition(SEPARATOR)[2], next(iter(each.outputs), None), each.qparams)
        for each in makers
    ]
    return {
        "in_body": True,
        "inputs": [*inputs, *(Operand(weight.name, weight, None) for weight in node.weights)],
        "outputs": [Operand(tensor.name, tensor, node.qparams) for tensor in node.outputs],
        "histogram": None,
        "rescales": [],
        "boundaries": [],
    }
