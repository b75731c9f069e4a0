"""Draws the bodies of `cond` and `while_loop` as groups, in front of the op that runs them."""

from collections.abc import Iterator
from dataclasses import replace

from hetq.graph.model import Graph, ModuleCall, Node

CONTROL_FLOW = "control flow"
"""The type of the group that holds such an op with its bodies."""
BODY = "body"
SEPARATOR = "/"
"""Between the parts of the name of a body's node: `cond/true/mul`."""


def unfold_bodies(graph: Graph) -> Graph:
    """Each node of a body has the op's origin, so the whole is selected and placed as one."""
    if not any(node.bodies for node in graph.nodes.values()):
        return graph
    return Graph(part for node in graph.nodes.values() for part in _unfolded(node))


def _unfolded(node: Node) -> Iterator[Node]:
    if not node.bodies:
        yield node
        return
    title = node.origin or node.name
    scope = (*node.scope, ModuleCall(title, CONTROL_FLOW))
    # A `cond` reads its predicate first.
    own = node.inputs[:1] if ".cond" in node.op else ()
    operands, results, passed = node.inputs[len(own) :], list[str](), set[str]()
    for role, folded in node.bodies:
        body, prefix = unfold_bodies(folded), SEPARATOR.join([node.name, role, ""])
        entries = [inner.name for inner in folded.nodes.values() if inner.kind == "input"]
        # Weights and repeats are not among a node's inputs, so then their places are not known.
        wired = dict(zip(entries, operands, strict=True)) if len(entries) == len(operands) else {}
        passed.update(wired.values())
        exits = {inner.name for inner in folded.nodes.values() if inner.kind == "output"}
        for inner in body.nodes.values():
            reads = tuple(wired.get(name, prefix + name) for name in inner.inputs)
            if inner.name in wired:
                continue
            if inner.name in exits:
                results += reads
                continue
            nested = tuple(call for call in inner.scope if call.type in (CONTROL_FLOW, BODY))
            yield replace(
                inner,
                name=prefix + inner.name,
                inputs=reads,
                scope=(*scope, ModuleCall(f"{title}.{role}", BODY), *nested),
                origin=title,
                delegate=node.delegate,
            )
    rest = (name for name in operands if name not in passed)
    yield replace(
        node, inputs=tuple(dict.fromkeys([*own, *rest, *results])), scope=scope, bodies=()
    )
