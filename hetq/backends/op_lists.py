"""A quantizer and a partitioner for an integer NPU that is known by the ops which it takes.

Both are plain torchao and ExecuTorch classes, and know nothing of regions.
"""

import operator
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any, final

import torch
from executorch.exir.backend.backend_details import BackendDetails, PreprocessResult
from executorch.exir.backend.partitioner import DelegationSpec, Partitioner, PartitionResult
from executorch.exir.backend.utils import tag_constant_data
from torch import fx
from torch.export import ExportedProgram
from torch.fx.passes.infra.partitioner import CapabilityBasedPartitioner
from torch.fx.passes.operator_support import create_op_support
from torchao.quantization.pt2e.quantizer import (
    DerivedQuantizationSpec,
    QuantizationSpec,
    Quantizer,
    SharedQuantizationSpec,
)
from torchao.quantization.pt2e.quantizer.quantizer import Q_ANNOTATION_KEY

from hetq.ir import ops
from hetq.trees import leaves
from hetq.upstream.private_names import final_annotation

WhyNot = Callable[[fx.Node], str | None]
"""Why the NPU cannot run an ATen node, as a clause that can follow "because". None if it can."""

_IN_FLOAT = "it is not quantized"
_FREE = frozenset({"getitem", "dropout", "clone", "contiguous", "alias", "detach"})
_WEIGHTED = ops.CONVOLUTIONS | {"linear"}
_KEEP_THEIR_GRID = ops.MOVES | {"max_pool1d", "max_pool2d"}


def op_name(node: fx.Node) -> str:
    """Such as `conv2d`, or `add` for `aten.add_.Tensor`. Empty for a node that is no op."""
    return ops.family_of(node.target) if node.op == "call_function" else ""


def only(names: Collection[str]) -> WhyNot:
    """For an NPU that has these operators, without limits."""
    return lambda node: None if op_name(node) in names else f"it has no {op_name(node)} operator"


def _is_float(node: fx.Node) -> bool:
    value = node.meta.get("val")
    return isinstance(value, torch.Tensor) and value.is_floating_point()


class OpListQuantizer(Quantizer):
    """Quantizes what each op that is taken reads and writes, with biases in 32 bits."""

    def __init__(
        self, why_not: WhyNot, activation: QuantizationSpec, weight: QuantizationSpec
    ) -> None:
        self._why_not = why_not
        self._activation = activation
        self._weight = weight

    def annotate(self, model: fx.GraphModule) -> fx.GraphModule:
        for node in model.graph.nodes:
            if Q_ANNOTATION_KEY in node.meta or not self._takes(node):
                continue
            inputs: dict[fx.Node, Any] = {
                source: self._activation for source in node.all_input_nodes if _is_float(source)
            }
            chain, output = [node], self._activation
            if op_name(node) in _WEIGHTED:
                inputs |= self._parameters(node)
                for kinds in (ops.BATCH_NORMS, ops.CLAMPS):
                    users = list(chain[-1].users)
                    fuses = len(users) == 1 and op_name(users[0]) in kinds
                    if fuses and (kinds is ops.BATCH_NORMS or self._takes(users[0])):
                        chain += users
            elif op_name(node) in _KEEP_THEIR_GRID and node.args[0] in inputs:
                output = SharedQuantizationSpec((node.args[0], node))
            for member in chain:
                member.meta[Q_ANNOTATION_KEY] = final_annotation(
                    inputs if member is node else {},
                    output if member is chain[-1] and _is_float(member) else None,
                )
        return model

    def validate(self, model: fx.GraphModule) -> None:
        """Whatever it annotates is valid."""

    def _takes(self, node: fx.Node) -> bool:
        if node.target is operator.getitem:
            return self._takes(node.all_input_nodes[0])
        return bool(op_name(node)) and (op_name(node) in _FREE or not self._why_not(node))

    def _parameters(self, node: Any) -> dict[fx.Node, Any]:
        source, weight, *rest = node.args
        bias = rest[0] if rest else None
        if weight.op != "get_attr":
            return {}
        per_channel = self._weight.ch_axis is not None
        specs = {weight: self._weight}
        if per_channel and "transpose" in op_name(node):
            # Its output channels are on the second axis, which has only those of one group.
            specs[weight] = replace(self._weight, ch_axis=1)
            if bias is not None and bias.meta["val"].numel() != weight.meta["val"].shape[1]:
                return specs
        if bias is not None and bias.op == "get_attr":
            specs[bias] = DerivedQuantizationSpec(
                [(source, node), (weight, node)],
                _accumulator_grid,
                torch.int32,
                -(2**31) + 1,
                2**31 - 1,
                torch.per_channel_symmetric if per_channel else torch.per_tensor_symmetric,
                0 if per_channel else None,
            )
        return specs


def _accumulator_grid(observers: Any) -> tuple[torch.Tensor, torch.Tensor]:
    activation, weight = (observer.calculate_qparams()[0] for observer in observers)
    return (scale := (activation * weight).float()), torch.zeros_like(scale, dtype=torch.int32)


class OpListPartitioner(Partitioner):
    """Takes each quantized op that the NPU can run, with all that it decomposes into.

    Its delegates take and give integers. `rejections` has the reason for each node that it left.
    """

    def __init__(self, backend: type[BackendDetails], why_not: WhyNot = lambda node: None) -> None:
        super().__init__()
        self.rejections: list[tuple[fx.Node, str]] = []
        self._delegation = DelegationSpec(backend.__name__, [])
        self._why_not = why_not
        self._key = f"why_not_{id(self)}"

    def transform_for_pre_decomposition(self, program: ExportedProgram) -> ExportedProgram:
        """Judges each op while it is still whole. Its parts inherit the `custom` metadata."""
        verdicts: dict[fx.Node, str] = {}
        for node in program.graph.nodes:
            if not (name := op_name(node)) or name in ops.QDQ:
                continue
            floats = [
                source
                for source in node.all_input_nodes
                if op_name(source) not in ops.DEQUANTIZE and verdicts.get(source) != ""
                if any(getattr(v, "is_floating_point", bool)() for v in leaves(source.meta["val"]))
            ]
            why = None if name in _FREE else self._why_not(node)
            in_float = floats or not node.all_input_nodes
            verdicts[node] = why or (_IN_FLOAT if in_float else "")
            node.meta["custom"] = {**node.meta.get("custom", {}), self._key: verdicts[node]}
        return program

    def partition(self, program: ExportedProgram) -> PartitionResult:
        nodes = [node for node in program.graph.nodes if op_name(node)]
        verdicts = {node: node.meta.get("custom", {}).get(self._key) for node in nodes}
        taken = {node for node, why in verdicts.items() if why == ""}
        self.rejections += [
            (node, why) for node, why in verdicts.items() if why and why != _IN_FLOAT
        ]
        # Backwards, so that a dequantize and a quantize before an op come along as one rescale.
        for node in reversed(nodes):
            feeds = taken.issuperset(node.users)
            if op_name(node) in ops.DEQUANTIZE and feeds:
                taken.add(node)
            elif op_name(node) in ops.QUANTIZE:
                source = node.all_input_nodes[0]
                rescales = op_name(source) in ops.DEQUANTIZE and len(source.users) == 1
                if source in taken or (feeds and rescales):
                    taken.add(node)
        support = create_op_support(lambda _, node: node in taken)
        groups = CapabilityBasedPartitioner(program.graph_module, support, True)
        tags = {}
        for group in groups.propose_partitions():
            tags[tag := f"tag{group.id}"] = self._delegation
            for node in group.nodes:
                node.meta["delegation_tag"] = tag
        tag_constant_data(program)
        return PartitionResult(program, tags)


def listing(program: ExportedProgram) -> PreprocessResult:
    """What a backend with no compiler can put in a delegate: its ops, as text."""
    names = (ops.name_of(node.target) for node in program.graph.nodes if op_name(node))
    return PreprocessResult("\n".join(names).encode())


@final
class HetqNotDeployable(BackendDetails):
    """Stands in for a compiler that is not there. No runtime has this backend."""

    @staticmethod
    def preprocess(program: ExportedProgram, compile_specs: Any) -> PreprocessResult:
        return listing(program)
