"""Qualcomm's quantizer, with a mask that leaves attention's scores some bits.

It writes a mask's -inf as minus the number of levels. At 16 bits that is -65535, so the masked
scores are rounded to whole numbers. -255, which it uses at 8 bits, hides a score just as well.
"""

import math
from collections.abc import Callable

import torch
from executorch.backends.qualcomm.quantizer.quantizer import QnnQuantizer
from torch import fx

from hetq.ir import ops


class MaskingQuantizer(QnnQuantizer):
    def transform_for_annotation(self, model: fx.GraphModule) -> fx.GraphModule:
        model = super().transform_for_annotation(model)
        scalar = torch.ops.aten.scalar_tensor.default
        for node in model.graph.find_nodes(op="call_function", target=scalar):
            if node.args[0] == -math.inf:
                node.update_arg(0, ops.HIDDEN)
        model.recompile()
        return model


def is_wide(node: fx.Node, chosen: Callable[[fx.Node], bool]) -> bool:
    """Whether it is chosen, or must have as many bits as a node that is.

    Qualcomm's passes lose a change of width that stands beside a move, a join or a `where`.
    """

    def moves(each: fx.Node) -> bool:
        return each.op == "call_function" and ops.family_of(each.target) in ops.MOVES | {"to"}

    def joined(each: fx.Node) -> bool:
        return any(
            (chosen(user) and ops.family_of(user.target) in ops.JOINS | {"where"})
            or (moves(user) and joined(user))
            for user in each.users
        )

    return (
        chosen(node) or joined(node) or (moves(node) and is_wide(node.all_input_nodes[0], chosen))
    )
