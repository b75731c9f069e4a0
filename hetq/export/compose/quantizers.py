"""Confining a quantizer to one region of the user's own graph.

The region is copied out, transformed and annotated alone, as in the engine, and copied back. An
`alias` stands in for each of its inputs and outputs. These keep observers from being shared
across a boundary, and tell the partitioners whose each q/dq node is.
"""

from collections.abc import Collection, Mapping
from dataclasses import replace
from operator import attrgetter
from typing import Any

import networkx as nx
import torch
from torch import fx
from torchao.quantization import pt2e
from torchao.quantization.pt2e.quantizer import (
    DerivedQuantizationSpec,
    QuantizationAnnotation,
    QuantizationSpec,
    Quantizer,
    SharedQuantizationSpec,
)
from torchao.quantization.pt2e.quantizer.quantizer import Q_ANNOTATION_KEY

from hetq.backends.registry import Adapter
from hetq.compile.quantize import Hazards, RegionQuantizer, respecify
from hetq.errors import InputError
from hetq.ir import ops
from hetq.ir.origin import mark, origins
from hetq.ir.program import Program
from hetq.upstream.pt2e import fold_batch_norms, preparing_for_qat

# Keys of `custom`, the only metadata that exporting a module again keeps.
BOUNDARY = "hetq_boundary"
ORIGIN = "hetq_origin"


class ScopedQuantizer(Quantizer):
    """`region` is a part of `source`, with in-place ops swapped for their functional forms."""

    def __init__(
        self,
        adapter: Adapter,
        source: Program,
        region: Program,
        hazards: Hazards,
    ) -> None:
        self._adapter = adapter
        self._exported = {step.name: source.by_name[step.name].op for step in region.steps}
        self._steps = region.by_name
        self._hazards = hazards
        self._annotations: dict[fx.Node, QuantizationAnnotation] = {}

    def transform_for_annotation(self, model: fx.GraphModule) -> fx.GraphModule:
        self._annotations = {}
        if not (nodes := self._claim(model.graph)):
            return model  # its only op was folded away
        alone, inputs, outputs = _copy_out(model, nodes)
        alone = self._annotated(alone)
        self._annotations = _copy_back(model, alone, nodes, inputs, outputs)
        return model

    def annotate(self, model: fx.GraphModule) -> fx.GraphModule:
        for node, annotation in self._annotations.items():
            node.meta[Q_ANNOTATION_KEY] = annotation
        return model

    def validate(self, model: fx.GraphModule) -> None:
        """The backend's quantizer validated the region while it stood alone."""

    def _claim(self, graph: fx.Graph) -> list[fx.Node]:
        """Nodes that another region has copied back are marked, and may have any name."""
        fresh = (node for node in graph.nodes if ORIGIN not in node.meta.get("custom", ()))
        nodes = {node.name: node for node in fresh if node.name in self._steps}
        for name, step in self._steps.items():
            if name not in nodes and (step.base in ops.BATCH_NORMS or step.base == "getitem"):
                continue
            if name not in nodes or ops.name_of(nodes[name].target) != self._exported[name]:
                raise InputError(
                    f"The graph has no {self._exported[name]} named {name}. "
                    "Prepare `program.module()` of the program that was given to compose."
                )
            nodes[name].target = ops.resolve(step.op)
            mark(nodes[name], step.origin or name)
        return list(nodes.values())

    def _annotated(self, alone: fx.GraphModule) -> fx.GraphModule:
        backend = self._adapter.create()
        if (inner := backend.quantizer()) is None:
            return alone
        quantizer = RegionQuantizer(backend, inner, self._hazards)
        qat = preparing_for_qat()
        if quantizer.rewrite(alone) and not qat:
            fold_batch_norms(alone)
        alone = _weights_first(quantizer.transform_for_annotation(_weights_first(alone)))
        quantizer.annotate(alone)
        quantizer.validate(alone)
        if qat:
            respecify(alone.graph, _faked)
        return alone


def _weights_first(module: fx.GraphModule) -> fx.GraphModule:
    """As in an exported module. Arm fuses a convolution and a batch norm only if they adjoin."""
    first = next(node for node in module.graph.nodes if node.op not in ("placeholder", "get_attr"))
    for weight in module.graph.find_nodes(op="get_attr"):
        first.prepend(weight)
    module.recompile()
    return module


def _faked(spec: QuantizationSpec, constant: bool) -> QuantizationSpec:
    """The spec with a fake quantizer, whose range follows the tensor as training moves it."""
    made = spec.observer_or_fake_quant_ctr(dtype=spec.dtype)
    if isinstance(made, pt2e.FakeQuantizeBase) or spec.is_dynamic:
        return spec
    following = {
        pt2e.MinMaxObserver: pt2e.MovingAverageMinMaxObserver,
        pt2e.HistogramObserver: pt2e.MovingAverageMinMaxObserver,
        pt2e.PerChannelMinMaxObserver: pt2e.MovingAveragePerChannelMinMaxObserver,
    }.get(type(made))
    # Any other observer is the backend's own algorithm, and stays.
    observer = following.with_args(eps=float(made.eps)) if following else None
    faking = pt2e.FakeQuantize.with_args(observer=observer or spec.observer_or_fake_quant_ctr)
    return replace(spec, observer_or_fake_quant_ctr=faking)


def _copy_out(
    model: fx.GraphModule, nodes: list[fx.Node]
) -> tuple[fx.GraphModule, list[fx.Node], list[fx.Node]]:
    """The nodes as a module, with the model's nodes that it reads and those that it gives."""
    graph, inside = fx.Graph(), set(nodes)
    sources = dict.fromkeys(source for node in nodes for source in node.all_input_nodes)
    inputs = [source for source in sources if source not in inside and source.op != "get_attr"]
    outputs = [node for node in nodes if not inside.issuperset(node.users)]
    copies = {source: graph.placeholder(source.name) for source in inputs}
    for source, copy in copies.items():
        copy.meta["val"] = source.meta["val"]
    for node in nodes:
        # Each use of a weight gets its own node, and so its own observer.
        copies[node] = graph.node_copy(node, lambda n: copies.get(n) or graph.node_copy(n))
    graph.output(tuple(copies[node] for node in outputs))
    return fx.GraphModule(model, graph), inputs, outputs


def _copy_back(
    model: fx.GraphModule,
    alone: fx.GraphModule,
    old: list[fx.Node],
    inputs: list[fx.Node],
    outputs: list[fx.Node],
) -> dict[fx.Node, QuantizationAnnotation]:
    """Puts `alone` in the place of the `old` nodes. Returns its annotations, for the copies."""
    graph, copies, exits = model.graph, dict[fx.Node, fx.Node](), dict[fx.Node, fx.Node]()
    marked, end = origins(alone.graph), alone.graph.output_node()
    origin = next(filter(None, marked.values()), old[0].name)
    held = (*model.named_parameters(remove_duplicate=False), *model.named_buffers())
    paths = {id(tensor): path for path, tensor in held}

    def boundary(source: fx.Node) -> fx.Node:
        value = source.meta.get("val")
        if not (isinstance(value, torch.Tensor) and value.is_floating_point()):
            return source
        alias = graph.call_function(torch.ops.aten.alias.default, (source,))
        alias.meta = {"val": value, "custom": {BOUNDARY: True, ORIGIN: origin}}
        return alias

    with graph.inserting_before(old[-1]):
        for node, source in zip(alone.graph.find_nodes(op="placeholder"), inputs, strict=True):
            copies[node] = boundary(source)
        for node in alone.graph.nodes:
            if node.op in ("call_function", "get_attr"):
                copies[node] = copy = graph.node_copy(node, copies.__getitem__)
                copy.meta.pop(Q_ANNOTATION_KEY, None)
            if node.op == "call_function":
                copy.meta["custom"] = {
                    **copy.meta.get("custom", {}),
                    ORIGIN: marked[node] or origin,
                }
            elif node.op == "get_attr":
                tensor = attrgetter(node.target)(alone)
                copy.target = paths.get(id(tensor)) or _attach(model, f"hetq_{copy.name}", tensor)
        results: Any = end.args[0]
        for given, result in zip(outputs, results, strict=True):
            exits[result] = exits.get(result) or boundary(copies[result])
            given.replace_all_uses_with(exits[result])
    for node in reversed(old):
        weights = [source for source in node.all_input_nodes if source.op == "get_attr"]
        graph.erase_node(node)
        for weight in (weight for weight in weights if not weight.users):
            graph.erase_node(weight)
    _sort(graph)
    model.recompile()
    own = {node: copy for node, copy in copies.items() if copy not in inputs}
    return _translated(own, {node: to for node, to in exits.items() if to is not copies[node]}, end)


def _attach(model: fx.GraphModule, name: str, tensor: torch.Tensor) -> str:
    if isinstance(tensor, torch.nn.Parameter):
        model.register_parameter(name, tensor)
    else:
        model.register_buffer(name, tensor)
    return name


def _sort(graph: fx.Graph) -> None:
    """Restores a running order in place, as annotations hold on to the nodes."""
    position = {node: index for index, node in enumerate(graph.nodes)}
    feeds = nx.DiGraph({node: list(node.users) for node in graph.nodes})
    end = graph.output_node()
    for node in nx.lexicographical_topological_sort(feeds, position.__getitem__):
        if node is not end:
            end.prepend(node)


def _translated(
    copies: Mapping[fx.Node, fx.Node], exits: Mapping[fx.Node, fx.Node], end: fx.Node
) -> dict[fx.Node, QuantizationAnnotation]:
    """The annotations of the nodes, for their copies. That of `end` is shared among `exits`."""

    def place(held: Any) -> Any:
        if isinstance(held, fx.Node):
            return copies[held]
        source, user = held
        return copies[source], exits[source] if user is end else copies[user]

    def spec(old: Any) -> Any:
        if isinstance(old, SharedQuantizationSpec):
            return SharedQuantizationSpec(place(old.edge_or_node))
        if isinstance(old, DerivedQuantizationSpec):
            return replace(old, derived_from=list(map(place, old.derived_from)))
        return old

    def annotation(node: fx.Node, sources: Collection[fx.Node]) -> QuantizationAnnotation:
        old = node.meta[Q_ANNOTATION_KEY]
        reads = {copies[n]: spec(s) for n, s in old.input_qspec_map.items() if n in sources}
        gives = None if node is end else spec(old.output_qspec)
        return replace(old, input_qspec_map=reads, output_qspec=gives)

    made = {copy: annotation(n, copies) for n, copy in copies.items() if Q_ANNOTATION_KEY in n.meta}
    if Q_ANNOTATION_KEY in end.meta:
        made |= {alias: annotation(end, [result]) for result, alias in exits.items()}
    return made
