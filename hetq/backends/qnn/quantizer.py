"""Qualcomm's quantizer, with a mask that leaves attention's scores some bits.

It writes a mask's -inf as minus the number of levels. At 16 bits that is -65535, so the masked
scores are rounded to whole numbers. -255, which it uses at 8 bits, hides a score just as well.
"""

import math

import torch
from executorch.backends.qualcomm.quantizer.quantizer import QnnQuantizer
from torch import fx

_HIDDEN = -255.0


class MaskingQuantizer(QnnQuantizer):
    def transform_for_annotation(self, model: fx.GraphModule) -> fx.GraphModule:
        model = super().transform_for_annotation(model)
        scalar = torch.ops.aten.scalar_tensor.default
        for node in model.graph.find_nodes(op="call_function", target=scalar):
            if node.args[0] == -math.inf:
                node.update_arg(0, _HIDDEN)
        model.recompile()
        return model
