"""Arm's quantizer, with one weight scale for a grouped transposed convolution.

Such a weight is (inputs, outputs / groups, ...), so no axis runs along the output channels. Arm
takes the first axis all the same, and then neither the bias nor its own passes fit the scales.
"""

from typing import Any

from executorch.backends.arm.quantizer import arm_quantizer as arm
from torch import fx
from torchao.quantization.pt2e.quantizer.quantizer import Q_ANNOTATION_KEY

from hetq.backends.arm.repairs import is_grouped_deconvolution


class ArmQuantizer(arm.TOSAQuantizer):
    def __init__(self, compile_spec: Any, wide: bool, per_channel: bool) -> None:
        super().__init__(compile_spec)
        config = (
            arm.get_symmetric_a16w8_quantization_config
            if wide
            else arm.get_symmetric_quantization_config
        )
        self.set_global(config(per_channel))
        self._one_scale = config(False)

    def annotate(self, model: fx.GraphModule) -> fx.GraphModule:
        model = super().annotate(model)
        for node in filter(is_grouped_deconvolution, model.graph.nodes):
            specs = getattr(node.meta.get(Q_ANNOTATION_KEY), "input_qspec_map", {})
            weight, bias = node.args[1:3]
            if specs.get(weight):
                specs[weight] = self._one_scale.get_weight_qspec(node)
            if specs.get(bias):
                specs[bias] = self._one_scale.get_bias_qspec(node)
        return model
