"""What the stock flow's graphs say of themselves: where a node came from, and who annotated it."""

import linecache
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from types import FrameType
from typing import Any

from torch import fx
from torch.fx.graph_module import _WrappedCall

from hetq.upstream.watching.intercepting import intercepted


def ancestors(node: fx.Node) -> Iterator[tuple[int, str]]:
    """The node and those that it was made from, nearest first, each as its graph's id and name.

    torch keeps this through tracing and passes, for ExecuTorch's Inspector.
    """
    yield id(node.graph), node.name
    pending = list(node.meta.get("from_node") or ())
    while pending:
        source = pending.pop()
        yield source.graph_id, source.name
        pending += source.from_node


def calls_intercepted(handler: Callable[..., Any]) -> AbstractContextManager[None]:
    """`handler` takes the original, its `self`, the graph module and that one's arguments."""
    return _replaced(_WrappedCall, "__call__", handler)


def running_node(frame: FrameType, line: int) -> fx.Node | None:
    """The node that a graph module's generated code is at."""
    module, file = frame.f_locals.get("self"), frame.f_code.co_filename
    if not (isinstance(module, fx.GraphModule) and "<eval_with_key>" in file):
        return None
    name = linecache.getline(file, line).strip().partition(" ")[0].rstrip(":")
    return next((node for node in module.graph.nodes if node.name == name), None)


def specs_of(node: fx.Node) -> tuple[list[fx.Node], bool]:
    """The operands that its annotation quantizes, and whether it quantizes its result."""
    if not (annotation := node.meta.get("quantization_annotation")):
        return [], False
    operands = [each for each, spec in (annotation.input_qspec_map or {}).items() if spec]
    return operands, annotation.output_qspec is not None


@contextmanager
def annotating_intercepted(handler: Callable[..., Any]) -> Iterator[None]:
    """For every quantizer, as one may wrap others in any way."""
    from torchao.quantization.pt2e.quantizer import Quantizer

    with ExitStack() as stack:
        for kind in dict.fromkeys(_subclasses(Quantizer)):
            if "annotate" in vars(kind):
                stack.enter_context(_replaced(kind, "annotate", handler))
        yield


def partitioning_intercepted(handler: Callable[..., Any]) -> AbstractContextManager[None]:
    from executorch.exir.backend.partitioner import Partitioner

    return intercepted(Partitioner.__call__, handler)


@contextmanager
def _replaced(kind: type, name: str, handler: Callable[..., Any]) -> Iterator[None]:
    """For a method that calls `super()`, whose code cannot be swapped."""
    original = vars(kind)[name]
    setattr(kind, name, lambda *args, **kwargs: handler(original, *args, **kwargs))
    try:
        yield
    finally:
        setattr(kind, name, original)


def _subclasses(kind: type) -> Iterator[type]:
    each: type
    for each in kind.__subclasses__():
        yield each
        yield from _subclasses(each)
