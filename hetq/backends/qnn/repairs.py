"""Rewrites of a graph around what Qualcomm's lowering gets wrong."""

import torch
from torch import fx

from hetq.backends.arm import repairs as arm

aten = torch.ops.aten
_MAX_POOLS = aten.max_pool2d.default, aten.max_pool2d_with_indices.default


def convolve_batch_norms(module: fx.GraphModule) -> list[tuple[fx.Node, str]]:
    """Its builder folds the mean into the bias, and rescales that around its old zero point."""
    what = "it is made a depthwise convolution, as Qualcomm's lowering would clip its bias"
    return [(node, what) for node, _ in arm.convolve_batch_norms(module)]


def spell_out_strides(graph: fx.Graph) -> None:
    """Its builder raises on `max_pool2d(x, k)`, which means `max_pool2d(x, k, k)`."""
    for node in graph.nodes:
        if node.target in _MAX_POOLS and not any(node.args[2:3]) and "stride" not in node.kwargs:
            node.args = (*node.args[:2], node.args[1], *node.args[3:])
