"""Confining a partitioner to one target's ops.

While a backend looks at the graph, every other op is disguised as one that no backend knows. So
it finds the edges of its regions by its own rules, just as it does in the engine.
"""

import operator
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from executorch.exir.backend.partitioner import Partitioner, PartitionResult
from torch import fx
from torch.export import ExportedProgram

from hetq.backends.registry import Adapter
from hetq.errors import InputError
from hetq.export.compose.quantizers import BOUNDARY, ORIGIN
from hetq.ir import ops
from hetq.ir.origin import mark, origin_of, origins
from hetq.ir.program import DELEGATE
from hetq.upstream.torch_names import schema_of

_LIBRARY = torch.library.Library("hetq", "FRAGMENT")
_LIBRARY.define("elsewhere() -> Tensor")


def scoped_partitioners(
    adapters: Mapping[str, Adapter], targets: Mapping[str, str]
) -> list[Partitioner]:
    """One for each target that delegates. `targets` gives the target of each of the user's ops."""
    made = {name: adapter.create().partitioner() for name, adapter in adapters.items()}
    inner = {name: partitioner for name, partitioner in made.items() if partitioner}
    return [ScopedPartitioner(name, adapters[name], inner, targets) for name in inner]


class ScopedPartitioner(Partitioner):
    def __init__(
        self,
        target: str,
        adapter: Adapter,
        partitioners: Mapping[str, Partitioner],
        targets: Mapping[str, str],
    ) -> None:
        super().__init__()
        self.target = target
        self._adapter = adapter
        self._partitioners = partitioners
        self._targets = targets

    def transform_for_pre_decomposition(self, program: ExportedProgram) -> ExportedProgram:
        _dissolve_boundaries(program)
        twins = {}
        for node in self._foreign(program.graph):
            if twin := _twin(node.target):
                twins[twin], node.target = node.target, twin
        given = program
        try:
            program.graph_module.recompile()
            program = self._partitioners[self.target].transform_for_pre_decomposition(program)
            self._adapter.create().repair(program.graph_module)
        finally:
            for each in (given, program):
                for node in each.graph.nodes:
                    node.target = twins.get(node.target, node.target)
                each.graph_module.recompile()
        return program

    def ops_to_not_decompose(
        self, program: ExportedProgram
    ) -> tuple[list[Any], Callable[[fx.Node], bool]]:
        """ExecuTorch keeps only what every partitioner asks for, so each asks for all of it."""
        asked = {name: p.ops_to_not_decompose(program) for name, p in self._partitioners.items()}

        def kept(node: fx.Node) -> bool:
            target = self._targets.get(origin_of(node) or "")
            if node.op != "call_function" or target not in asked:
                return False
            wanted, check = asked[target]
            op = ops.resolve(ops.name_of(node.target).removeprefix("edge."))
            return op in wanted and (not check or check(node))

        return list(dict.fromkeys(op for wanted, _ in asked.values() for op in wanted)), kept

    def partition(self, program: ExportedProgram) -> PartitionResult:
        with _hidden(self._foreign(program.graph)):
            return self._partitioners[self.target].partition(program)

    def _foreign(self, graph: fx.Graph) -> list[fx.Node]:
        def delegated(node: fx.Node) -> bool:
            call = node.all_input_nodes[0] if node.target is operator.getitem else node
            return call.op == "call_function" and ops.name_of(call.target) == DELEGATE

        return [
            node
            for node, origin in origins(graph).items()
            if delegated(node) or self._targets.get(origin or "") != self.target
        ]


def _dissolve_boundaries(program: ExportedProgram) -> None:
    """Gives each q/dq node to the region within whose aliases it lies, and drops the aliases."""
    for node in program.graph.nodes:
        if origin := node.meta.get("custom", {}).get(ORIGIN):
            mark(node, origin)
    marked = origins(program.graph)
    if marked and not any(marked.values()):
        raise InputError(
            "These partitioners know ops by marks that the composed quantizer leaves. "
            "Call prepare_pt2e with it first, even if no target quantizes."
        )
    for node, origin in marked.items():
        if origin:
            mark(node, origin)
    for node in marked:
        if node.target is torch.ops.aten.alias.default and BOUNDARY in node.meta.get("custom", ()):
            node.replace_all_uses_with(source := node.all_input_nodes[0])
            program.graph_signature.replace_all_uses(node.name, source.name)
            program.graph.erase_node(node)


@cache
def _twin(op: Any) -> Any:
    """The same function under a name that no pass matches, so that a graph can still be traced.

    Views have none: an operator defined in Python may not return its input.
    """
    if getattr(op, "namespace", None) != "aten":
        return None
    schema = schema_of(op)
    if any(part.alias_info for part in (*schema.arguments, *schema.returns)):
        return None
    name, signature = op.__name__.replace(".", "_"), str(schema).partition("(")[2]
    _LIBRARY.define(f"{name}({signature}")
    _LIBRARY.impl(name, op, "CompositeExplicitAutograd")
    return getattr(torch.ops.hetq, name).default


@contextmanager
def _hidden(nodes: list[fx.Node]) -> Iterator[None]:
    before = {node: (node.target, node.meta) for node in nodes}
    for node in nodes:
        node.target = ops.resolve("edge.hetq.elsewhere.default")
        node.meta = {key: value for key, value in node.meta.items() if key != "custom"}
    try:
        yield
    finally:
        for node, (target, meta) in before.items():
            node.target, node.meta = target, meta
