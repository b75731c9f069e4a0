"""Most passes end by retracing the graph, even if they found nothing to do in it.

A plain retrace of a graph that a retrace made, and that nothing has touched since, is left out.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import cache
from typing import Any

from executorch.exir.pass_base import ExportPass, _ExportPassBase
from torch import fx
from torch.fx.passes.infra.pass_base import PassResult

from hetq.upstream.patching import wrapped

_DRIVING = {"call", "requires", "ensures"}
"""The methods that a pass may have of its own, and still retrace plainly."""


@cache
def _is_plain(kind: type) -> bool:
    hooks = {n for base in (ExportPass, _ExportPassBase) for n in vars(base) if n[:2] != "__"}
    own = {name for base in kind.__mro__ if base not in ExportPass.__mro__ for name in vars(base)}
    return issubclass(kind, ExportPass) and not own & hooks - _DRIVING - {"_abc_impl"}


def _state(graph: fx.Graph) -> list[Any]:
    """fx gives a node new `args` whenever it changes them, so identity tells."""
    parts = ((n, n.name, n.target, n.args, n.kwargs, n.meta.get("val")) for n in graph.nodes)
    return [part for some in parts for part in some]


def _call(original: Callable[..., Any], owner: Any, module: fx.GraphModule) -> Any:
    kind: Any = type(owner)
    before = getattr(module.graph, "hetq_retraced", None)
    if before and _is_plain(kind):
        now = _state(module.graph)
        if len(now) == len(before) and all(a is b for a, b in zip(now, before, strict=True)):
            return PassResult(module, True)
    result = original(owner, module)
    graph = result.graph_module.graph
    if _is_plain(kind) and not graph.find_nodes(op="get_attr"):
        graph.hetq_retraced = _state(graph)
    return result


def patches() -> Iterator[AbstractContextManager[None]]:
    yield wrapped(_ExportPassBase, "call", _call)
