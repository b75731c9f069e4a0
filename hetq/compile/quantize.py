"""Quantizing one region with its backend's own quantizer."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import fx
from torchao.quantization.pt2e.quantize_pt2e import prepare_pt2e
from torchao.quantization.pt2e.quantizer import QuantizationSpec, Quantizer, SharedQuantizationSpec
from torchao.quantization.pt2e.quantizer.quantizer import Q_ANNOTATION_KEY

from hetq.backends import Backend
from hetq.backends.blame import backends_turn, own_turn
from hetq.calibrate.bodies import convert_with_bodies, prepare_bodies
from hetq.calibrate.guards.ranges import narrow_averages, swamped_linears
from hetq.calibrate.observers import varying_nodes
from hetq.calibrate.statistics import Stats
from hetq.ir import ops
from hetq.ir.capture import Capture
from hetq.ir.float_model import FloatModel
from hetq.ir.materialize import Materializer
from hetq.ir.origin import origin_of, origins
from hetq.ir.program import Program, Step, Weight
from hetq.ir.tensors import Contents
from hetq.jobs.worker import checkpoint
from hetq.partition.answers import Region

aten = torch.ops.aten


@dataclass(frozen=True)
class Hazards:
    """The ops whose values call for more care than their quantizer takes."""

    narrow: Collection[str] = ()
    """Averages whose outputs are too small for their inputs' scale."""
    swamped: Collection[str] = ()
    """Linear layers whose outputs have a few huge values."""
    spared: Collection[str] = ()
    """Those that stay in float."""
    widened: Collection[str] = ()
    """Those that get 16 bits."""

    @staticmethod
    def of(region: Region, model: FloatModel, stats: Mapping[str, Stats]) -> "Hazards":
        def held(units: Collection[str]) -> set[str]:
            return {step.origin or "" for unit in units for step in model.steps[unit]}

        own = model.region(region.units)
        wide = held(region.widened)
        narrow = narrow_averages(own, stats) - wide
        return Hazards(narrow, swamped_linears(own, stats), held(region.spared), wide)


class RegionQuantizer(Quantizer):
    """A backend's quantizer, with the target's options, but for the ops that must stay in float."""

    def __init__(self, backend: Backend, inner: Quantizer, hazards: Hazards) -> None:
        self._backend = backend
        self._inner = inner
        self._hazards = hazards
        self.repairs: dict[str, str] = {}
        self._top: fx.GraphModule | None = None
        self._origins: Mapping[fx.Node, str | None] = {}
        if hazards.widened:
            backend.widen(inner, lambda node: self._origins.get(node) in hazards.widened)

    def rewrite(self, module: fx.GraphModule) -> dict[str, str]:
        """To be called before batch norms are folded. Returns what was done, by op."""
        for node in module.graph.nodes:
            # A pool works on its input's grid. A mean may have a grid of its own.
            pools = node.target == aten.adaptive_avg_pool2d.default and node.args[1] == [1, 1]
            if pools and origin_of(node) in self._hazards.narrow:
                node.target, node.args = aten.mean.dim, (node.args[0], [-1, -2], True)
        return {origin_of(node) or "": what for node, what in self._backend.rewrite(module)}

    def transform_for_annotation(self, model: fx.GraphModule) -> fx.GraphModule:
        if self._top:
            return model  # the body of a loop
        self._top = self._inner.transform_for_annotation(model)
        return self._top

    def annotate(self, model: fx.GraphModule) -> fx.GraphModule:
        if model is self._top:
            self._origins = origins(model.graph) if self._hazards.widened else {}
            self._inner.annotate(model)
            with own_turn():
                self._spare(model.graph, marked := origins(model.graph))
            respecify(model.graph, self._backend.adjust)
            swamped = {*self._hazards.swamped}.intersection(self._hazards.spared)
            self._quantize_at_run_time(model, {n: o for n, o in marked.items() if o in swamped})
        return model

    def _spare(self, graph: fx.Graph, marked: Mapping[fx.Node, str | None]) -> None:
        """Takes the annotations off the ops that stay in float."""
        for node, origin in marked.items():
            spec = getattr(node.meta.get(Q_ANNOTATION_KEY), "output_qspec", None)
            averages = "mean" in str(node.target) or "avg" in str(node.target)
            shared = isinstance(spec, SharedQuantizationSpec)
            if origin in self._hazards.narrow and averages and shared:
                self.repairs[origin or ""] = (
                    "it is kept in float: its quantizer would reuse its input's scale, "
                    "which is far too coarse for an average"
                )
        spared = {*self._hazards.spared, *self.repairs}
        _unannotate(graph, {node for node, origin in marked.items() if origin in spared})

    def _quantize_at_run_time(self, model: fx.GraphModule, ops: Mapping[fx.Node, Any]) -> None:
        """So these ops keep their integer weights and kernels, while their outputs are float."""
        backend = self._backend
        if not ops or not (scheme := backend.dynamic_schemes.get(backend.scheme)):
            return
        others = [n for n in model.graph.nodes if Q_ANNOTATION_KEY not in n.meta and n not in ops]
        quantizer: Any = type(backend)(backend.options, scheme).quantizer()
        quantizer.annotate(model)
        for node in others:
            node.meta.pop(Q_ANNOTATION_KEY, None)
        what = "its output stays in float, but its weights are quantized, and its input at run time"
        self.repairs |= dict.fromkeys(ops.values(), what)

    def validate(self, model: fx.GraphModule) -> None:
        if model is self._top:
            self._inner.validate(model)

    def prepare_obs_or_fq_callback(self, model: fx.GraphModule, observers: Any) -> None:
        self._inner.prepare_obs_or_fq_callback(model, observers)


def respecify(graph: fx.Graph, change: Callable[[Any, bool], Any]) -> None:
    """Replaces each spec that has an observer. `change` is told whether it is a constant's."""
    varying = varying_nodes(graph)

    def changed(spec: Any, tensor: fx.Node) -> Any:
        return change(spec, tensor not in varying) if isinstance(spec, QuantizationSpec) else spec

    for node in graph.nodes:
        if old := node.meta.get(Q_ANNOTATION_KEY):
            node.meta[Q_ANNOTATION_KEY] = replace(
                old,
                input_qspec_map={n: changed(spec, n) for n, spec in old.input_qspec_map.items()},
                output_qspec=changed(old.output_qspec, node),
            )


def _unannotate(graph: fx.Graph, nodes: set[fx.Node]) -> None:
    """An op that takes its qparams from one of `nodes` has none left, so it goes as well."""

    def leans_on(spec: Any) -> bool:
        if not isinstance(spec, SharedQuantizationSpec):
            return False
        held = spec.edge_or_node
        return (held[1] if isinstance(held, tuple) else held) in nodes

    while nodes:
        for node in nodes:
            node.meta.pop(Q_ANNOTATION_KEY, None)
        nodes = {
            node
            for node in graph.nodes
            if (annotation := node.meta.get(Q_ANNOTATION_KEY))
            and any(map(leans_on, [annotation.output_qspec, *annotation.input_qspec_map.values()]))
        }


def quantize(
    region: Program,
    contents: Contents,
    backend: Backend,
    hazards: Hazards,
    calibrate: Callable[[fx.GraphModule], None],
) -> tuple[Program, dict[str, str]]:
    """The region with q/dq steps, and what was repaired, by op."""
    with backends_turn():
        quantizer = backend.quantizer()
    if quantizer is None:
        return region, {}
    materializer = Materializer(region, contents)
    module = materializer.module()
    sparing = RegionQuantizer(backend, quantizer, hazards)
    with backends_turn(), materializer.for_every_size():
        rewrites = sparing.rewrite(module)
        prepared = prepare_pt2e(module, sparing)
        bodies = (
            prepare_bodies(prepared, quantizer, hazards.spared) if backend.quantizes_bodies else []
        )
    checkpoint()
    calibrate(prepared)
    checkpoint()
    with backends_turn():
        converted = convert_with_bodies(prepared, bodies, backend.folds_weights)
        repairs = backend.repair(converted)
    marked = origins(converted.graph)
    program = _named(Capture(contents).module(converted), region)
    return program, rewrites | sparing.repairs | {
        marked[node] or "": what for node, what in repairs
    }


def _named(program: Program, region: Program) -> Program:
    """Gives back the names that quantizing lost: of inputs, of weights and of modules."""
    program = program.with_inputs(list(region.inputs))
    scopes = {step.origin: step.scope for step in region.steps}
    weights: dict[str | None, list[Weight]] = {}
    for step in region.steps:
        weights.setdefault(step.origin, []).extend(step.find(Weight))

    def named(step: Step) -> Step:
        origin = _qdq_origin(program, step) if step.base in ops.QDQ else step.origin
        own = weights.get(origin, ())

        def weight(new: Weight) -> Weight:
            old = next((w for w in own if w.spec.shape == new.spec.shape), None)
            return replace(new, name=old.name) if old and new.name.startswith("_") else new

        return replace(step.mapped(Weight, weight), origin=origin, scope=scopes.get(origin, ()))

    return Program(region.inputs, tuple(map(named, program.steps)), program.outputs, region.symbols)


def _qdq_origin(program: Program, step: Step) -> str | None:
    """The op that made the tensor, or for a weight or an input the op that reads it."""
    source: Step | None = step
    while source and source.base in ops.QDQ:
        source = program.by_name.get(getattr(source.args[0], "name", ""))
    if source:
        return source.origin
    while step.base in ops.QDQ and program.users[step.name]:
        step = program.users[step.name][0]
    return step.origin
