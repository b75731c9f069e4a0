"""Lowering a region with a backend's passes. Each run of its kernels stands as one delegate."""

import copy
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, final

from executorch.exir import EdgeCompileConfig, EdgeProgramManager, to_edge_transform_and_lower
from executorch.exir.backend.backend_details import BackendDetails, PreprocessResult
from executorch.exir.backend.partitioner import DelegationSpec, Partitioner, PartitionResult
from executorch.exir.backend.utils import tag_constant_data
from executorch.exir.lowered_backend_module import get_lowered_submodules
from torch import fx
from torch.export import ExportedProgram
from torch.fx.passes.infra.partitioner import CapabilityBasedPartitioner
from torch.fx.passes.operator_support import create_op_support

from hetq.backends import KernelBackend, Log
from hetq.ir import ops
from hetq.ir.origin import origins
from hetq.ir.program import ALLOC, GETITEM


@dataclass(frozen=True)
class Converted:
    judged: fx.Graph
    """The Edge graph before the passes, in which each node that is taken has a delegation tag."""
    manager: EdgeProgramManager
    """With a delegate for each run."""
    kernels: Mapping[Any, ExportedProgram]
    """What the passes made of each delegate, by its module."""


def convert(exported: ExportedProgram, backend: KernelBackend, log: Log) -> Converted:
    config = EdgeCompileConfig(preserve_ops=list(backend.preserved_ops()), _check_ir_validity=False)
    edge = to_edge_transform_and_lower(exported, compile_config=config)
    module = edge.exported_program().graph_module
    marked = origins(module.graph)
    judged = [node for node in marked if not _is_glue(node)]
    # By the user's op, which is taken whole or not at all.
    refused = {marked[node]: why for node in reversed(judged) if (why := backend.why_not(node))}
    runs = _runs(module, {node for node in judged if marked[node] not in refused})

    manager = edge.to_backend(_Tagging({node.name: tag for node, tag in runs.items()}))
    kernels = {}
    for _, delegate, _ in get_lowered_submodules(manager.exported_program().graph_module):
        alone = EdgeProgramManager(copy.deepcopy(delegate.original_module), compile_config=config)
        kernels[delegate] = alone.transform(backend.passes()).exported_program()
        refused |= _left_over(kernels[delegate].graph, backend)

    for node in judged:
        if why := refused.get(marked[node]):
            log.rejections.append((node, why))
        else:
            node.meta["delegation_tag"] = runs[node]
    return Converted(module.graph, manager, kernels)


def _is_glue(node: fx.Node) -> bool:
    """Whether it only serves the ops around it."""
    glue = ops.QDQ | {"sym_size"}
    return ops.name_of(node.target) in (GETITEM, ALLOC) or ops.family_of(node.target) in glue


def _runs(module: fx.GraphModule, offered: set[fx.Node]) -> dict[fx.Node, str]:
    """A tag for each node of each run. A run has its q/dq nodes, which become kernels too."""

    def joins(_: Any, node: fx.Node) -> bool:
        if node.op != "call_function" or ops.family_of(node.target) == "sym_size":
            return False
        if ops.name_of(node.target) == GETITEM:
            return node.args[0] in offered
        return node in offered or _is_glue(node)

    groups = CapabilityBasedPartitioner(module, create_op_support(joins), True).propose_partitions()
    return {
        node: f"run{group.id}"
        for group in groups
        if not offered.isdisjoint(group.nodes)
        for node in group.nodes
    }


def _left_over(graph: fx.Graph, backend: KernelBackend) -> Iterator[tuple[str | None, str]]:
    for node, origin in origins(graph).items():
        if not _is_glue(node) and not backend.is_kernel(node):
            op = ops.family_of(node.target).lstrip("_")
            yield origin, f"{backend.title}'s passes make no kernel of {op} here"


class _Tagging(Partitioner):
    def __init__(self, tags: Mapping[str, str]) -> None:
        super().__init__()
        self._tags = tags

    def partition(self, program: ExportedProgram) -> PartitionResult:
        for node in program.graph.nodes:
            if node.name in self._tags:
                node.meta["delegation_tag"] = self._tags[node.name]
        tag_constant_data(program)
        spec = DelegationSpec(HetqKernels.__name__, [])
        return PartitionResult(program, dict.fromkeys(self._tags.values(), spec))


@final
class HetqKernels(BackendDetails):
    """Holds a run's place. No `.pte` names it, as linking puts the kernels there."""

    @staticmethod
    def preprocess(program: ExportedProgram, compile_specs: Any) -> PreprocessResult:
        return PreprocessResult(b"")
