"""Folds the q/dq nodes inside a region into the ops around them."""

from collections.abc import Callable
from dataclasses import replace

from hetq.graph.model import Graph, Node, QParams

QDQ = ("quantize", "dequantize")


def fold_qdq(graph: Graph, crosses: Callable[[Node, Node], bool]) -> Graph:
    """Keeps a q/dq node only where its tensor `crosses` a boundary, from its maker to a reader.

    An op whose output is quantized in its own region gets those `qparams`. An op that reads a
    dequantized weight gets the weight.
    """
    nodes = graph.nodes
    maker: dict[str, Node | None] = {}
    for node in nodes.values():
        if node.kind not in QDQ:
            maker[node.name] = node
        else:
            maker[node.name] = maker[node.inputs[0]] if node.inputs else None

    readers: dict[str, set[str]] = {name: set() for name in nodes}
    for node in reversed(list(nodes.values())):
        for name in node.inputs:
            readers[name] |= readers[node.name] if node.kind in QDQ else {node.name}

    stands_for: dict[str, tuple[str, ...]] = {}
    weights = {name: node.weights for name, node in nodes.items()}
    badges: dict[str, QParams | None] = {}
    kept = []
    for name, node in nodes.items():
        inputs = tuple(dict.fromkeys(real for read in node.inputs for real in stands_for[read]))
        weights[name] += tuple(w for read in node.inputs if not maker[read] for w in weights[read])
        source = maker[name]
        if source and node.kind == "quantize" and source.name in node.inputs:
            badges.setdefault(source.name, node.qparams)
        if node.kind in QDQ and not (
            source and any(crosses(source, nodes[r]) for r in readers[name])
        ):
            stands_for[name] = inputs[:1]
        else:
            stands_for[name] = (name,)
            kept.append(replace(node, inputs=inputs, weights=weights[name]))
    return Graph(
        replace(node, qparams=badges[node.name])
        if node.kind == "op" and node.name in badges
        else node
        for node in kept
    )
