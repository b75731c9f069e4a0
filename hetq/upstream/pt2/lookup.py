"""The objects of torch that a `.pt2` names: operators and container types."""

import importlib
import json
from collections import OrderedDict
from functools import cache
from typing import Any

import torch
from torch.utils import _pytree as pytree

from hetq.upstream.pt2.trust import LIBRARIES, inert, operator_name, unknown_operator

_CONTAINERS = {
    "builtins.tuple": tuple,
    "builtins.list": list,
    "collections.deque": list,
    "torch.fx.immutable_collections.immutable_list": list,
}


@cache
def find_operator(saved: str) -> Any:
    """The operator that a file calls `saved`."""
    library, op, *overload = operator_name(saved).split(".")
    if library == "higher_order" and not overload:
        importlib.import_module("torch._higher_order_ops.wrap")
        return getattr(torch.ops.higher_order, op)
    if not overload:
        return getattr(importlib.import_module(library), op)
    importlib.import_module(LIBRARIES.get(library, "torch"))
    found = getattr(getattr(getattr(torch.ops, library), op, None), overload[0], None)
    # `aten` also holds TorchScript's built-ins, such as `save`, which the dispatcher does not know.
    if (
        not isinstance(found, torch._ops.OpOverload)
        or not torch._C._dispatch_has_kernel(found.name())
        or found.overloadpacket is torch.ops.aten.from_file
    ):
        raise unknown_operator(saved)
    return found


def read_tree(text: str, named_tuples: dict[str, Any]) -> pytree.TreeSpec:
    """The structure of a call's inputs or outputs, in built-in containers alone.

    A class, such as a Hugging Face output, becomes a dict of its fields, so nothing is imported.
    """

    def read(entry: dict[str, Any]) -> pytree.TreeSpec:
        kind, context = entry["type"], entry["context"]
        children = [read(child) for child in entry["children_spec"]]
        if kind is None:
            return pytree.treespec_leaf()
        if kind in _CONTAINERS:
            return pytree.TreeSpec(_CONTAINERS[kind], None, children)
        if kind == "collections.namedtuple":
            keys = named_tuples.get(context, {}).get("field_names")
        elif kind == "collections.defaultdict":
            keys = context["dict_context"]
        else:
            keys = field_names(_keys(context), len(children))
        if keys is None:
            return pytree.TreeSpec(tuple, None, children)
        container = OrderedDict if kind == "collections.OrderedDict" else dict
        return pytree.TreeSpec(container, [inert(key) for key in keys], children)

    return read(json.loads(text)[1])


def field_names(context: Any, count: int) -> list[Any] | None:
    """The keys in the context of a tree with `count` children, if it has any."""
    if isinstance(context, list) and context and isinstance(context[0], list):
        # A dataclass lists the fields that it holds, then those that are None.
        context = context[0]
    return list(context) if isinstance(context, list | tuple) and len(context) == count else None


def _keys(context: Any) -> Any:
    try:
        # An enum key is stored as a class to import and a member's name. The name is enough.
        return json.loads(context, object_hook=lambda entry: entry.get("name"))
    except (TypeError, ValueError):
        return context  # A registered class may dump its context in any form.
