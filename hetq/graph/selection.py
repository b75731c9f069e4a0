"""Ways to grow a selection. Each takes and gives names of nodes."""

from collections.abc import Callable, Iterable, Mapping, Set
from time import monotonic

from hetq.errors import InputError
from hetq.graph.hierarchy import Hierarchy
from hetq.graph.model import Graph, Node

_SEARCH_SECONDS = 1.0
_FIELDS: Mapping[str, Callable[[Node], tuple[str, ...]]] = {
    "name": lambda node: (node.name,),
    "op": lambda node: (node.op, "dq" if node.kind == "dequantize" else ""),
    "module": lambda node: (node.module, *(w for c in node.scope for w in (c.path, c.type))),
}


def downstream(tree: Hierarchy, names: Set[str]) -> set[str]:
    return _reachable(tree.graph, names, backwards=False)


def upstream(tree: Hierarchy, names: Set[str]) -> set[str]:
    return _reachable(tree.graph, names, backwards=True)


def between(tree: Hierarchy, names: Set[str]) -> set[str]:
    """All that lies on a path from one selected node to another."""
    return downstream(tree, names) & upstream(tree, names)


def same_op(tree: Hierarchy, names: Set[str]) -> set[str]:
    ops = {tree.graph.nodes[name].op for name in names}
    return {*names, *(node.name for node in tree.graph.ops if node.op in ops)}


def same_place(tree: Hierarchy, names: Set[str]) -> set[str]:
    """The same position in every repeat of the most repeated block around each node."""
    found = set(names)
    for index in map(tree.index.__getitem__, names):
        blocks = [item for item in tree.lineage(index) if item.children]
        if blocks:
            block = max(blocks, key=lambda item: len(tree.repeats[item.id]))
            offset = index - block.start
            found.update(tree.nodes[twin.start + offset].name for twin in tree.repeats[block.id])
    return found


def enclosing(tree: Hierarchy, names: Set[str]) -> set[str]:
    """For each node, the innermost group around it that is not wholly selected yet."""
    found = set(names)
    members: dict[str, set[str]] = {}
    for name in names:
        for item in reversed(list(tree.lineage(tree.index[name]))):
            if item.id not in members:
                members[item.id] = {node.name for node in tree.nodes[item.start : item.end]} - names
                found |= members[item.id]
            if members[item.id]:
                break
    return found


def search(graph: Graph, query: str) -> list[str]:
    """Nodes by text or by `/regex/`, in any field or after `name:`, `op:` or `module:`.

    A module is found by its path or by its type.
    """
    prefix, colon, rest = query.strip().partition(":")
    scoped = bool(colon) and prefix in _FIELDS
    fields = [_FIELDS[prefix]] if scoped else list(_FIELDS.values())
    text = rest.strip() if scoped else query.strip()
    if not text:
        return []
    import regex  # the first picture does without it

    is_regex = len(text) > 2 and text[0] == text[-1] == "/"
    deadline = monotonic() + _SEARCH_SECONDS
    try:
        pattern = regex.compile(text[1:-1] if is_regex else regex.escape(text), regex.IGNORECASE)
        words = {n.name: {w for field in fields for w in field(n)} for n in graph.nodes.values()}
        texts = set().union(*words.values())
        hits = {t for t in texts if pattern.search(t, timeout=max(deadline - monotonic(), 1e-3))}
    except regex.error as error:
        raise InputError(f"Not a regular expression: {error}.") from None
    except TimeoutError:
        raise InputError("That regular expression takes too long. Simplify it.") from None
    return [name for name, own in words.items() if not hits.isdisjoint(own)]


def _reachable(graph: Graph, names: Iterable[str], *, backwards: bool) -> set[str]:
    import networkx as nx  # slow to import, and the first picture does without it

    dag = graph.dag.reverse(copy=False) if backwards else graph.dag
    return {name for layer in nx.bfs_layers(dag, list(names)) for name in layer}
