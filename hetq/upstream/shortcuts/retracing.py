"""Each of some 40 passes rebuilds the whole graph, and runs every op on fake tensors again.

Here an op whose output type is already known is only copied.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import cache
from inspect import getsource
from typing import Any
from unittest.mock import patch

import torch
from executorch.exir.pass_base import ProxyValue, _ExportPassBase
from torch import fx
from torch.fx.immutable_collections import immutable_list
from torch.utils import _pytree as pytree

from hetq.upstream import inference
from hetq.upstream.patching import wrapped

_SIMPLE = frozenset({int, float, bool, str, type(None), torch.dtype})
_LISTS = frozenset({list, immutable_list})


def _run_node(original: Callable[..., Any], interpreter: Any, node: fx.Node) -> Any:
    """Leaves formatting the node, and making it torch's current one, until an op needs them."""
    interpreter.node = node
    interpreter.callback.hetq_interpreter = interpreter
    nested = isinstance(node.target, torch._ops.HigherOrderOperator)
    if nested or node.op not in ("call_function", "placeholder"):
        return original(interpreter, node)
    args, kwargs = interpreter.fetch_args_kwargs_from_env(node)
    return getattr(interpreter, node.op)(node.target, args, kwargs)


def _emit(
    original: Callable[..., Any],
    owner: Any,
    kind: str,
    target: Any,
    args: Any,
    kwargs: Any,
    meta: Any,
) -> ProxyValue:
    key, interpreter = None, getattr(owner, "hetq_interpreter", None)
    if kind == "call_function":
        values, sources, plain = _apart(args)
        named, named_sources, plain_too = _apart(kwargs)
        key = inference.signature(target, values, named)
        # A pass that gives a node no metadata relies on the tracer to copy the current node's.
        whole = "nn_module_stack" in meta or (interpreter and _is_own(meta, interpreter.node))
        if key and whole and plain and plain_too:
            value = inference.recall(key, owner.fake_tensor_mode, meta.data.get("val"))
            if value is not None:
                graph = owner.tracer.graph
                is_aten = isinstance(target, torch._ops.OpOverload)
                name = graph._target_to_str(target.overloadpacket.__name__) if is_aten else None
                node = graph.create_node(kind, target, tuple(sources), named_sources, name)
                node.meta.update(meta.data, val=value, tensor_meta=None)
                return ProxyValue(value, fx.Proxy(node, owner.tracer))
    if interpreter is None:
        return original(owner, kind, target, args, kwargs, meta)
    with interpreter._set_current_node(interpreter.node):
        result = original(owner, kind, target, args, kwargs, meta)
    inference.remember(key, result.data)
    return result


def _is_own(meta: Any, node: fx.Node) -> bool:
    return meta.data.keys() == node.meta.keys() and meta.data.get("val") is node.meta.get("val")


def _apart(tree: Any) -> tuple[Any, Any, bool]:
    """Its values, its nodes, and whether it has no tensor or module for the tracer to convert."""
    values, nodes, plain = [], [], True
    for each in tree.values() if isinstance(tree, dict) else tree:
        value = node = each
        if (kind := type(each)) is ProxyValue:
            value, node = each.data, each.node
        elif kind in _SIMPLE or (kind in _LISTS and _SIMPLE.issuperset(map(type, each))):
            pass
        elif isinstance(each, (tuple, list, dict)):
            value, node, inner = _apart(each)
            plain &= inner
        elif isinstance(each, (torch.Tensor, torch.nn.Module, fx.Proxy)):
            plain = False
        values.append(value)
        nodes.append(node)
    if isinstance(tree, dict):
        return dict(zip(tree, values, strict=True)), dict(zip(tree, nodes, strict=True)), plain
    form = list if isinstance(tree, list) else tuple
    return form(values), form(nodes), plain


class _Unwarning:
    """fx's own pytree, which it walks for each new node only to warn of a symbolic argument."""

    def __getattr__(self, name: str) -> Any:
        return getattr(pytree, name)

    def tree_iter(self, tree: Any) -> Iterator[Any]:
        return iter(())


@cache
def _walks_only_to_warn() -> bool:
    uses = (getsource(each).count("tree_iter") for each in (fx.graph, fx.Graph.create_node))
    return tuple(uses) == (1, 1)


def _placeholder(
    original: Callable[..., Any], owner: Any, name: str, value: Any, meta: Any
) -> ProxyValue:
    node = owner.tracer.graph.create_node("placeholder", name)
    node.meta = meta.data
    node.meta["val"] = value
    return ProxyValue(value, fx.Proxy(node, owner.tracer))


def _retrace(original: Callable[..., Any], owner: Any, *args: Any) -> Any:
    outer = getattr(owner, "hetq_interpreter", None)
    try:
        return original(owner, *args)
    finally:
        owner.hetq_interpreter = outer


def patches() -> Iterator[AbstractContextManager[Any]]:
    if _walks_only_to_warn():
        yield patch.object(fx.graph, "pytree", _Unwarning())
    yield wrapped(_ExportPassBase, "call_submodule", _retrace)
    yield wrapped(_ExportPassBase, "_fx", _emit)
    yield wrapped(_ExportPassBase, "placeholder", _placeholder)
    yield wrapped(_ExportPassBase.ExportInterpreter, "run_node", _run_node)
