"""All about what is selected: one node, many ops, or with nothing selected the model."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

from hetq.graph.model import Graph, Node, QParams, Tensor
from hetq.ui import text
from hetq.ui.canvas.overlays import target_colours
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
    colours = target_colours(tab.now.plan) if tab.now.project else {}
    common = {"tab": tab, "result": tab.result, "colours": colours}
    if tab.focus or len(tab.selection) == 1:
        node = tab.focus or graph.nodes[next(iter(tab.selection))]
        return render("panels/node", charts=charts, **common, **_node(tab, graph, node))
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
    placement = result.nodes.get(origin.name) if result and origin and node.kind == "op" else None
    if not tab.focus and result:
        placement = result.nodes.get(node.name)
    name = origin.name if origin else None
    boundaries = [
        boundary
        for boundary in (result.boundaries if result else ())
        if name == boundary.tensor or name in boundary.consumers
    ]
    known = {each.tensor: each.destination_qparams for each in boundaries}
    known |= placement.input_qparams if placement else {}
    reader = origin if origin and node.kind == "op" else node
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
        "inputs": inputs,
        "outputs": [Operand(tensor.name, tensor, qparams) for tensor in node.outputs],
        "qparams": qparams,
        "histogram": project.histogram(name) if project and name and not tab.read_only else None,
        "rescales": tab.rescales([name] if name else []),
        "boundaries": boundaries,
    }
