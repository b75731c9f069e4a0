"""Each of some 40 passes rebuilds the whole graph, and runs every op on fake tensors again.

Here an op whose output type is already known is only copied.
"""

import operator
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch
from executorch.exir.pass_base import ProxyValue, _ExportPassBase
from torch import fx

from hetq.trees import map_leaves
from hetq.upstream import inference
from hetq.upstream.patching import wrapped

_data, _node = operator.attrgetter("data"), operator.attrgetter("node")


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
    key = None
    if kind == "call_function":
        values, named = map_leaves((args, kwargs), ProxyValue, _data)
        key = inference.signature(target, values, named)
        # A pass that gives a node no metadata relies on the tracer to copy the current node's.
        if key and "nn_module_stack" in meta and _is_plain((args, kwargs)):
            value = inference.recall(key, owner.fake_tensor_mode, meta.data.get("val"))
            if value is not None:
                graph = owner.tracer.graph
                is_aten = isinstance(target, torch._ops.OpOverload)
                name = graph._target_to_str(target.overloadpacket.__name__) if is_aten else None
                node = graph.create_node(
                    kind, target, *map_leaves((tuple(args), kwargs), ProxyValue, _node), name
                )
                node.meta.update(meta.data, val=value, tensor_meta=None)
                return ProxyValue(value, fx.Proxy(node, owner.tracer))
    interpreter = getattr(owner, "hetq_interpreter", None)
    if interpreter is None:
        return original(owner, kind, target, args, kwargs, meta)
    with interpreter._set_current_node(interpreter.node):
        result = original(owner, kind, target, args, kwargs, meta)
    inference.remember(key, result.data)
    return result


def _is_plain(tree: Any) -> bool:
    """Whether the tracer has nothing to convert, as it would a tensor or a module."""
    if isinstance(tree, (tuple, list, dict)):
        return all(map(_is_plain, tree.values() if isinstance(tree, dict) else tree))
    return not isinstance(tree, (torch.Tensor, torch.nn.Module, fx.Proxy))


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


def patches() -> Iterator[AbstractContextManager[None]]:
    yield wrapped(_ExportPassBase, "call_submodule", _retrace)
    yield wrapped(_ExportPassBase, "_fx", _emit)
    yield wrapped(_ExportPassBase, "placeholder", _placeholder)
    yield wrapped(_ExportPassBase.ExportInterpreter, "run_node", _run_node)
