"""Steps that walk the whole graph for each node or delegate, and so take quadratic time."""

from bisect import bisect_left
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from importlib import import_module
from typing import Any

from executorch.exir import lowered_backend_module
from executorch.exir.backend import backend_api
from executorch.exir.backend.partitioner import Partitioner
from torch import fx, nn
from torch.export import ExportedProgram, ExportGraphSignature
from torch.fx.passes.infra import partitioner
from torchao.quantization.pt2e import utils

from hetq.upstream.patching import wrapped


def _namer(original: Callable[..., Any], prefix: str) -> Callable[[nn.Module], str]:
    """Numbers are taken in order, so a binary search finds the first free one."""
    stem = prefix.replace(".", "_")

    def name(module: nn.Module) -> str:
        def free(number: int) -> bool:
            return not hasattr(module, f"{stem}{number}")

        end = 0
        while not free(end):
            end = 2 * end + 1
        return f"{stem}{bisect_left(range(end), True, key=free)}"

    return name


class _LazyViewer:
    """Each node's set of descendants. XNNPACK's partitioner has them made, and never asks."""

    def __init__(self, make: Callable[[fx.GraphModule], Any], module: fx.GraphModule) -> None:
        self._make, self._module = make, module

    def downstreams_of(self, node: fx.Node) -> set[fx.Node]:
        self.downstreams_of = self._make(self._module).downstreams_of  # type: ignore[method-assign]
        return self.downstreams_of(node)


@contextmanager
def _fixed_weights(program: ExportedProgram) -> Iterator[None]:
    """Asking if a node is a weight rebuilds a table of all weights. Here none is added."""
    with ExitStack() as stack:
        for kind in ("parameters", "buffers", "lifted_tensor_constants"):
            name = f"inputs_to_{kind}"
            table, stored = getattr(program.graph_signature, name), vars(ExportGraphSignature)[name]

            def known(signature: Any, table: Any = table, stored: Any = stored) -> Any:
                return table if signature is program.graph_signature else stored.fget(signature)

            stack.callback(setattr, ExportGraphSignature, name, stored)
            setattr(ExportGraphSignature, name, property(known))
        yield


def _partition(original: Callable[..., Any], owner: Any, program: ExportedProgram) -> Any:
    with _fixed_weights(program):
        return original(owner, program)


def _cut_out(
    original: Callable[..., Any], module: Any, result: Any, program: ExportedProgram, nested: bool
) -> Any:
    with _fixed_weights(program):
        return original(module, result, program, nested)


def _sort(original: Callable[..., Any], graph: fx.Graph) -> None:
    """A stable sort leaves a sorted graph as it is, and the check is far quicker."""
    seen: dict[fx.Node, None] = {}
    earlier = seen.keys()
    for node in graph.nodes:
        if not node._input_nodes.keys() <= earlier:
            return original(graph)
        seen[node] = None


def patches() -> Iterator[AbstractContextManager[None]]:
    # The package has a function of the same name as this module.
    prepare = import_module("torch.ao.quantization.fx.prepare")
    yield wrapped(prepare, "get_new_attr_name_with_prefix", _namer)
    yield wrapped(utils, "get_new_attr_name_with_prefix", _namer)
    yield wrapped(partitioner, "_DependencyViewer", _LazyViewer)
    yield wrapped(Partitioner, "__call__", _partition)
    yield wrapped(backend_api, "_create_partitions_in_graph_module", _cut_out)
    yield wrapped(lowered_backend_module, "_stable_topological_sort_in_place", _sort)
