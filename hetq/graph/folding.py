"""Tidies the q/dq nodes of a graph for drawing."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from functools import partial

from hetq.graph.model import Graph, Node, QParams

QDQ = ("quantize", "dequantize")


def adopt_qdq(graph: Graph) -> Graph:
    """Moves q/dq nodes into modules, since a quantizer leaves them in none.

    That of a weight goes just before its first reader, and any other joins the node before it.
    """
    nodes: list[Node] = []
    waiting: dict[str, Node] = {}

    def add(node: Node) -> None:
        for name in node.inputs:
            if name in waiting:
                add(replace(waiting.pop(name), scope=node.scope))
        nodes.append(node)

    for node in graph.nodes.values():
        if node.kind not in QDQ:
            add(node)
        elif all(name in waiting for name in node.inputs):
            waiting[node.name] = node
        else:
            add(replace(node, scope=nodes[-1].scope))
    return Graph([*nodes, *waiting.values()])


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


def hosts(user: Graph, present: Collection[str], targets: Mapping[str, str]) -> dict[str, str]:
    """For each of the user's ops that a later graph lacks, the present op that stands for it.

        conv ─► batch_norm ─► relu      becomes      conv ─► relu      {batch_norm: conv}

    It is a neighbour on the same target, and in the same module, as far as there is one.
    """
    found = {node.name: node.name for node in user.ops if node.name in present}

    def kinship(node: Node, host: str) -> tuple[bool, int]:
        scopes = zip(node.scope, user.nodes[host].scope, strict=False)
        return targets[host] == targets[node.name], sum(a == b for a, b in scopes)

    absent = [node for node in user.ops if node.name not in found]
    # The second pass is for the ops that have only absent ones around them at first.
    for node in (*absent, *reversed(absent)):
        near = [found[n] for n in (*node.inputs, *user.dag.successors(node.name)) if n in found]
        if near and node.name not in found:
            found[node.name] = max(near, key=partial(kinship, node))
    return {name: host for name, host in found.items() if name != host}
