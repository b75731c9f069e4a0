"""Seeing what a partitioner takes, before anything is compiled. This runs in a worker."""

import math
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from executorch.exir.backend.partitioner import Partitioner, PartitionResult
from torch import fx
from torch.export import ExportedProgram

from hetq.backends import Backend
from hetq.compile.flow import delegated
from hetq.ir import ops
from hetq.ir.materialize import Materializer
from hetq.ir.program import Program
from hetq.ir.tensors import Contents
from hetq.trees import leaves
from hetq.upstream.runtime import has_kernel

Watch = Callable[[fx.Graph, Callable[[fx.Node], bool]], None]
"""Takes the tagged graph, and a test for the nodes that were kept from being decomposed."""


class Decided(BaseException):
    """The verdicts are all that is wanted, so compiling is skipped."""


class _Watched(Partitioner):
    """Another partitioner, whose tags are shown to `watch` before anything is compiled."""

    def __init__(self, inner: Partitioner, watch: Watch) -> None:
        super().__init__()
        self._inner = inner
        self._watch = watch

    def transform_for_pre_decomposition(self, program: ExportedProgram) -> ExportedProgram:
        return self._inner.transform_for_pre_decomposition(program)

    def ops_to_not_decompose(self, program: ExportedProgram) -> Any:
        return self._inner.ops_to_not_decompose(program)

    def partition(self, program: ExportedProgram) -> PartitionResult:
        result = self._inner.partition(program)
        kept, check = self.ops_to_not_decompose(program)

        def preserved(node: fx.Node) -> bool:
            name = ops.name_of(node.target)
            if ops.resolve(name.removeprefix("edge.")) not in kept:
                return False
            return not has_kernel(name) or not check or check(node)

        self._watch(result.tagged_exported_program.graph, preserved)
        return result


def lower_watched(
    exported: ExportedProgram, backend: Backend, partitioner: Partitioner | None, watch: Watch
) -> Any:
    return delegated(exported, backend, partitioner and _Watched(partitioner, watch))


def left_over(program: Program, contents: Contents, backend: Backend) -> float:
    """The values that portable kernels would write, at the example's size. Infinite on failure."""
    total = math.inf

    def count(graph: fx.Graph, preserved: object) -> None:
        nonlocal total
        calls = (node for node in graph.nodes if node.op == "call_function")
        work = (node for node in calls if ops.family_of(node.target) not in free)
        left = (node.meta.get("val") for node in work if "delegation_tag" not in node.meta)
        tensors = (value for value in leaves(list(left)) if isinstance(value, torch.Tensor))
        total = sum(program.size(_extent(tensor.numel())) for tensor in tensors)
        raise Decided

    materializer = Materializer(program, contents)
    exported = materializer.exported()
    with suppress(Decided, Exception), materializer.for_every_size():
        # A view costs nothing on portable kernels, unless it ends a delegate.
        free = ops.QDQ if (partitioner := backend.partitioner()) else {"view"}
        count(lower_watched(exported, backend, partitioner, count).exported_program().graph, None)
    return total


def _extent(size: Any) -> Any:
    return size.node.expr if isinstance(size, torch.SymInt) else size
