"""Naming the user's ops in a sentence."""

from collections.abc import Sequence

from hetq.graph.model import Graph


def naming(graph: Graph, nodes: Sequence[str]) -> str:
    """`conv2d_1 (model.py:12)`, or `conv2d_1 (model.py:12), relu and 3 more`."""
    source = graph.nodes[nodes[0]].source
    names = [f"{nodes[0]} ({source})" if source else nodes[0], *nodes[1:3]]
    if len(nodes) > 3:
        names[2] = f"{len(nodes) - 2} more"
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


def count(number: int, noun: str) -> str:
    plural = f"{noun[:-1]}ies" if noun.endswith("y") else f"{noun}s"
    return f"{number:,} {noun if number == 1 else plural}"
