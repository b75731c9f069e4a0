"""What a `.pt2` may name: operators, identifiers and container types.

torch turns a graph into Python source and pastes names into it unescaped, and it imports the
modules that a file mentions. Here each such string is looked up in a table or proved inert.
"""

import importlib
import json
import keyword
import math
import operator
from collections import OrderedDict
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch.utils import _pytree as pytree


class NeedsCode(Exception):
    """The file holds something that could run code. The message is a noun phrase for it."""


_ARITHMETIC = "getitem add sub mul truediv floordiv mod pow neg pos abs lshift rshift"
_LOGIC = "eq ne lt le gt ge and_ or_ not_"
_SYMBOLIC = "sym_int sym_float sym_ite sym_max sym_min sym_not sym_sqrt sym_sum"
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    f"{function.__module__}.{function.__name__}": function
    for function in (
        *(getattr(operator, name) for name in f"{_ARITHMETIC} {_LOGIC}".split()),
        *(getattr(torch, name) for name in _SYMBOLIC.split()),
        *(math.ceil, math.floor, math.trunc, round),
    )
}

_CONTROL_FLOW = {
    "associative_scan",
    "auto_functionalized",
    "auto_functionalized_v2",
    "cond",
    "invoke_subgraph",
    "map_impl",
    "out_dtype",
    "scan",
    "while_loop",
    "with_effects",
    "wrap_with_autocast",
    "wrap_with_set_grad_enabled",
}

_LIBRARIES = {
    "aten": "torch",
    "prims": "torch._prims",
    "quantized_decomposed": "torch.ao.quantization.fx._decomposed",
    "torchao": "torchao.quantization.quant_primitives",
    "torchvision": "torchvision",
}
"""Namespaces of operators that only compute, and the module that registers each."""

_CONTAINERS = {
    "builtins.tuple": tuple,
    "builtins.list": list,
    "collections.deque": list,
    "torch.fx.immutable_collections.immutable_list": list,
}


@cache
def find_operator(name: str) -> Any:
    """The operator that a file calls `name`."""
    if name in _FUNCTIONS:
        return _FUNCTIONS[name]
    found = None
    match name.split("."):
        case ["torch", "ops", "higher_order", op] if op in _CONTROL_FLOW:
            importlib.import_module("torch._higher_order_ops.wrap")
            return getattr(torch.ops.higher_order, op)
        case ["torch", "ops", library, op, overload] if library in _LIBRARIES:
            importlib.import_module(_LIBRARIES[library])
            found = getattr(getattr(getattr(torch.ops, library), op, None), overload, None)
    # `aten` also holds TorchScript's built-ins, such as `save`, which the dispatcher does not know.
    if (
        not isinstance(found, torch._ops.OpOverload)
        or not torch._C._dispatch_has_kernel(found.name())
        or found.overloadpacket is torch.ops.aten.from_file
    ):
        raise NeedsCode(f"a call of {name!r}, which is not one of torch's tensor operators")
    return found


def identifier(name: str) -> str:
    """A name that is safe as a variable in generated code."""
    if not name.isidentifier() or keyword.iskeyword(name):
        raise NeedsCode(f"the name {name!r}, which torch would paste into Python source")
    return name


def inert(value: Any) -> Any:
    """A key or a constant that is safe between quotes in generated code."""
    if isinstance(value, str):
        safe = value.isprintable() and not ('"' in value or "'" in value or "\\" in value)
    else:
        safe = value is None or isinstance(value, int | float)
    if not safe:
        raise NeedsCode(f"the value {value!r}, which torch would paste into Python source")
    return value


def attribute_path(path: str) -> str:
    """The dotted name of a weight, along which torch gets and sets attributes."""
    if "__" in path and any(part[:2] == part[-2:] == "__" for part in path.split(".")):
        raise NeedsCode(f"a weight named {path!r}, which reaches into Python's own attributes")
    return str(inert(path))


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
        context = context[
            0
        ]  # A dataclass lists the fields that it holds, then those that are None.
    return list(context) if isinstance(context, list | tuple) and len(context) == count else None


def _keys(context: Any) -> Any:
    try:
        # An enum key is stored as a class to import and a member's name. The name is enough.
        return json.loads(context, object_hook=lambda entry: entry.get("name"))
    except (TypeError, ValueError):
        return context  # A registered class may dump its context in any form.
