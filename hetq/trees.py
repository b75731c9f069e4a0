"""Nested tuples, lists and dicts. torch's pytree would do, at ten times the cost on every edit."""

from collections.abc import Callable, Iterator
from typing import Any


def leaves(tree: Any) -> Iterator[Any]:
    if isinstance(tree, (tuple, list, dict)):
        for branch in tree.values() if isinstance(tree, dict) else tree:
            yield from leaves(branch)
    else:
        yield tree


def map_leaves(tree: Any, kind: type | tuple[type, ...], change: Callable[[Any], Any]) -> Any:
    if isinstance(tree, kind):
        return change(tree)
    if isinstance(tree, list):
        return [map_leaves(branch, kind, change) for branch in tree]
    if isinstance(tree, tuple):
        return tuple(map_leaves(branch, kind, change) for branch in tree)
    if isinstance(tree, dict):
        return {key: map_leaves(branch, kind, change) for key, branch in tree.items()}
    return tree
