"""How an FX node remembers the user's node that it came from.

The mark is the innermost entry of `nn_module_stack`: tracing, decomposition and the backends'
passes all copy that key, whereas they rename nodes and some drop `custom`.
"""

from collections.abc import Callable
from contextvars import ContextVar

from torch import fx

from hetq.ir.program import Step

_KEY = "hetq_origin"
TRACER: ContextVar[Callable[[fx.Node], str | None] | None] = ContextVar("tracer", default=None)
"""Takes the place of the marks while a user's script is watched, as its graphs must not change."""


def module_stack(step: Step) -> dict[str, tuple[str, str]]:
    stack = {"L__self__": ("", "Model")}
    stack |= {f"L__self__{call.path}": (call.path, call.type) for call in step.scope}
    return stack | ({_KEY: (step.origin, "Op")} if step.origin else {})


def mark(node: fx.Node, origin: str) -> None:
    stack = node.meta.get("nn_module_stack") or {"L__self__": ("", "Model")}
    node.meta["nn_module_stack"] = {**stack, _KEY: (origin, "Op")}


def origin_of(node: fx.Node) -> str | None:
    if tracer := TRACER.get():
        return tracer(node)
    mark = (node.meta.get("nn_module_stack") or {}).get(_KEY)
    return mark[0] if mark else None


def origins(graph: fx.Graph) -> dict[fx.Node, str | None]:
    """Each op's origin. A node that a pass left unmarked counts as part of a neighbour."""
    found = {node: origin_of(node) for node in graph.nodes if node.op == "call_function"}
    for node in reversed(found):
        found[node] = found[node] or next(filter(None, map(found.get, node.users)), None)
    for node in found:
        found[node] = found[node] or next(filter(None, map(found.get, node.all_input_nodes)), None)
    return found
