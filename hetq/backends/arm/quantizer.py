"""Arm's quantizer, with other grids in three places.

A grouped transposed convolution has one weight scale. Its weight is (inputs, outputs / groups,
...), so no axis runs along the output channels. Arm takes the first axis all the same, and then
neither the bias nor its own passes fit the scales.

A 16-bit grid covers all that calibration saw, and no less than ±0.5. Arm's clips the rarest values,
and covers no less than ±8, which leaves a probability 12 bits.

A 16-bit softmax takes its `exp` over ±12. The NPU's table has 512 straight pieces, which under a
mask would be spread over ±255.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from executorch.backends.arm.quantizer import arm_quantizer as arm
from executorch.backends.arm.quantizer.arm_quantizer_utils import NodeFinder
from torch import Tensor, fx
from torchao.quantization.pt2e import MinMaxObserver
from torchao.quantization.pt2e.quantizer import FixedQParamsQuantizationSpec, SharedQuantizationSpec
from torchao.quantization.pt2e.quantizer.quantizer import Q_ANNOTATION_KEY

from hetq.backends.arm.repairs import is_grouped_deconvolution

aten = torch.ops.aten
_TOP = 2**15 - 1
_EXPONENTS = FixedQParamsQuantizationSpec(
    torch.int16, 12 / _TOP, 0, -_TOP, _TOP, torch.per_tensor_symmetric
)
"""exp(-12) rounds to zero in 16 bits, as does that of all that is clipped to it."""


class ArmQuantizer(arm.TOSAQuantizer):
    def __init__(self, compile_spec: Any, wide: bool, per_channel: bool) -> None:
        super().__init__(compile_spec)
        config = _wide if wide else arm.get_symmetric_quantization_config
        self.set_global(config(per_channel))
        self._per_channel = per_channel
        self._chosen: Callable[[fx.Node], bool] | None = None
        self._one_scale = config(False)

    def widen(self, chosen: Callable[[fx.Node], bool]) -> None:
        self._chosen = chosen
        self.set_node_finder(_wide(self._per_channel), _Chosen(chosen))

    def annotate(self, model: fx.GraphModule) -> fx.GraphModule:
        model = super().annotate(model)
        for node in filter(is_grouped_deconvolution, model.graph.nodes):
            specs, (weight, bias) = _input_specs(node), node.args[1:3]
            if specs.get(weight):
                specs[weight] = self._one_scale.get_weight_qspec(node)
            if specs.get(bias):
                specs[bias] = self._one_scale.get_bias_qspec(node)
        for node in model.graph.find_nodes(op="call_function", target=aten.exp.default):
            specs, source = _input_specs(node), node.args[0]
            if getattr(specs.get(source), "dtype", None) == torch.int16 and _is_shifted(source):
                specs[source] = source.meta[Q_ANNOTATION_KEY].output_qspec = _EXPONENTS
        if self._chosen:
            _keep_wide(model.graph, self._chosen)
        return model


class _Chosen(NodeFinder):
    def __init__(self, chosen: Callable[[fx.Node], bool]) -> None:
        self._chosen = chosen

    def find_nodes(self, model: fx.GraphModule) -> Iterator[fx.Node]:
        """Arm gives an input a grid of its own, which must be as fine as its readers'."""
        for node in model.graph.nodes:
            if any(map(self._chosen, node.users if node.op == "placeholder" else [node])):
                yield node


class _RoomyObserver(MinMaxObserver):
    """Leaves a quarter more for what calibration did not see. More would coarsen the tables."""

    def calculate_qparams(self) -> tuple[Tensor, Tensor]:
        return self._calculate_qparams(1.25 * self.min_val, 1.25 * self.max_val)


_WIDE = replace(
    arm.get_symmetric_a16w8_quantization_config().input_activation,
    observer_or_fake_quant_ctr=_RoomyObserver.with_args(eps=2**-16),
)


def _wide(per_channel: bool) -> Any:
    usual = arm.get_symmetric_a16w8_quantization_config(per_channel)
    return replace(usual, input_activation=_WIDE, output_activation=_WIDE)


def _keep_wide(graph: fx.Graph, chosen: Callable[[fx.Node], bool]) -> None:
    """Undoes two ways in which Arm would round a widened op's tensors to 8 bits."""
    for node in filter(chosen, graph.nodes):
        # A `cat` or a `where` shares a grid with its neighbours, which the first producer sets.
        if isinstance(edge := getattr(_output_spec(node), "edge_or_node", None), tuple):
            source, first = edge
            _input_specs(first)[source] = _WIDE
    returned = _input_specs(graph.output_node())
    returned |= {node: SharedQuantizationSpec(node) for node in returned if _output_spec(node)}


def _output_spec(node: fx.Node) -> Any:
    return getattr(node.meta.get(Q_ANNOTATION_KEY), "output_qspec", None)


def _input_specs(node: fx.Node) -> dict[Any, Any]:
    return getattr(node.meta.get(Q_ANNOTATION_KEY), "input_qspec_map", {})


def _is_shifted(node: Any) -> bool:
    """Whether it is `x - amax(x)` and has one reader, as in a softmax."""
    if node.target != aten.sub.Tensor or len(node.users) > 1 or not _input_specs(node):
        return False
    values, largest = node.args[:2]
    is_amax = getattr(largest, "target", None) == aten.amax.default
    return is_amax and largest.args[0] is values and largest.args[2:] == (True,) and not node.kwargs
