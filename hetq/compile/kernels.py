"""Lowering a region with a backend's passes. Each run of its kernels stands as one delegate."""

import copy
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, final

from executorch.exir import EdgeProgramManager, to_edge_transform_and_lower
from executorch.exir.backend.backend_details import BackendDetails, PreprocessResult
from executorch.exir.backend.partitioner import DelegationSpec, Partitioner, PartitionResult
from executorch.exir.backend.utils import tag_constant_data
from executorch.exir.lowered_backend_module import get_lowered_submodules
from torch import fx
from torch.export import ExportedProgram

from hetq.backends import KernelBackend, Log
from hetq.ir import ops
from hetq.ir.origin import origins
from hetq.ir.program import ALLOC, GETITEM
from hetq.partition.regions import cut
from hetq.upstream.private_names import unverified
from hetq.upstream.torch_names import schema_of


@dataclass(frozen=True)
class Converted:
    judged: fx.Graph
    """The Edge graph before the passes, in which each node that is taken has a delegation tag."""
    manager: EdgeProgramManager
    """With a delegate for each run."""
    kernels: Mapping[Any, ExportedProgram]
    """What the passes made of each delegate, by its module."""


def convert(exported: ExportedProgram, backend: KernelBackend, log: Log) -> Converted:
    config = unverified(backend.preserved_ops())
    edge = to_edge_transform_and_lower(exported, compile_config=config)
    _mend_flags(edge.exported_program().graph)
    graph = edge.exported_program().graph
    marked = origins(graph)
    judged = [node for node in marked if not _is_glue(node)]
    refused = {node: why for node in judged if (why := backend.why_not(node))}
    runs = _runs(graph, set(judged) - refused.keys())

    manager = edge.to_backend(_Tagging({node.name: tag for node, tag in runs.items()}))
    kernels, left = {}, dict[str | None, str]()
    for _, delegate, _ in get_lowered_submodules(manager.exported_program().graph_module):
        alone = EdgeProgramManager(copy.deepcopy(delegate.original_module), compile_config=config)
        kernels[delegate] = alone.transform(backend.passes()).exported_program()
        left |= _left_over(kernels[delegate].graph, backend)

    for node in judged:
        # Through the passes a node keeps only the name of the user's op, so that op is blamed.
        if why := refused.get(node) or left.get(marked[node]):
            log.rejections.append((node, why))
        else:
            node.meta["delegation_tag"] = runs[node]
    return Converted(graph, manager, kernels)


def _mend_flags(graph: fx.Graph) -> None:
    """A quantizer's pass may write 0 for False. Tracing would mend that; a kernel needs a bool."""
    for node in graph.nodes:
        if node.op == "call_function" and ops.name_of(node.target).startswith("edge."):
            given = zip(node.args, schema_of(node.target).arguments, strict=False)
            for position, (value, parameter) in enumerate(given):
                if type(value) is int and str(parameter.type) == "bool":
                    node.update_arg(position, bool(value))


def _is_glue(node: fx.Node) -> bool:
    """Whether it only serves the ops around it."""
    glue = ops.QDQ | {"sym_size"}
    return ops.name_of(node.target) in (GETITEM, ALLOC) or ops.family_of(node.target) in glue


def _runs(graph: fx.Graph, offered: set[fx.Node]) -> dict[fx.Node, str]:
    """A tag for each node of each run. A run has its q/dq nodes, which become kernels too."""
    calls = [node for node in graph.nodes if node.op == "call_function"]
    # The passes fold an op's q/dq nodes into it, so no cut may come between them.
    leaders = {node: node for node in calls}
    for node in calls:
        family, source = ops.family_of(node.target), next(iter(node.all_input_nodes), node)
        gives = ops.name_of(node.target) == GETITEM or family in ops.QUANTIZE
        if (
            gives
            and source in leaders
            and (family not in ops.QUANTIZE or leaders[source] in offered)
        ):
            leaders[node] = leaders[source]
        elif family in ops.DEQUANTIZE and (readers := offered.intersection(node.users)):
            leaders[node] = min(readers)
    reads: dict[str, dict[str, None]] = {node.name: {} for node in calls if leaders[node] is node}
    for node in calls:
        sources = (leaders[source] for source in node.all_input_nodes if source in leaders)
        reads[leaders[node].name] |= {s.name: None for s in sources if s is not leaders[node]}
    joins = {node.name: node in offered or ops.family_of(node.target) in ops.QDQ for node in calls}
    working = {node.name for node in offered}
    groups = cut({name: list(sources) for name, sources in reads.items()}, joins)
    tags = {
        name: f"run{number}"
        for number, (_, names) in enumerate(groups)
        if not working.isdisjoint(names)
        for name in names
    }
    return {node: tags[leader.name] for node, leader in leaders.items() if leader.name in tags}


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
