"""Rewrites of a quantized graph around what Arm's lowering gets wrong."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import fx

aten = torch.ops.aten
_QUANTIZE = torch.ops.quantized_decomposed.quantize_per_tensor.default
_DEQUANTIZE = torch.ops.quantized_decomposed.dequantize_per_tensor.default


def repair(module: fx.GraphModule) -> list[tuple[fx.Node, str]]:
    return [*_unfuse_activations(module.graph), *_pad_explicitly(module.graph)]


def _unfuse_activations(graph: fx.Graph) -> Iterator[tuple[fx.Node, str]]:
    """Arm drops a ReLU after a conv or a linear, leaving it to the output's range to clamp.

    That is right only if zero is the lowest value on the grid. It is not when a cat, or another op
    that shares qparams, brings in negative values.
    """
    for node in list(graph.nodes):
        user = next(iter(node.users), None)
        if node.target not in (aten.relu.default, aten.hardtanh.default, aten.relu6.default):
            continue
        if user and user.target == _QUANTIZE and node.args[0].target != _DEQUANTIZE:
            _, _, zero_point, lowest, *_ = user.args
            if zero_point != lowest:
                node.update_arg(0, _requantized(graph, node.args[0], user.args[1:], before=node))
                if user.args[5] == torch.int8:  # 16-bit grids are symmetric, so it is no news
                    yield node, "it is kept as its own op, as Arm would drop it and clamp nothing"


def _pad_explicitly(graph: fx.Graph) -> Iterator[tuple[fx.Node, str]]:
    """Uneven "same" padding becomes a pad op only after quantizing, which leaves it in float."""
    for node in list(graph.nodes):
        if node.target not in (aten.conv1d.padding, aten.conv2d.padding, aten.conv3d.padding):
            continue
        given: Any = node.normalized_arguments(graph.owning_module, normalize_to_only_use_kwargs=True)
        source, weight = given.kwargs["input"], given.kwargs["weight"]
        if given.kwargs["padding"] != "same" or source.target != _DEQUANTIZE:
            continue
        kernel = getattr(graph.owning_module, weight.args[0].target).shape[2:]
        dilation = list(given.kwargs["dilation"]) * len(kernel)
        totals = [step * (size - 1) for size, step in zip(kernel, dilation, strict=False)]
        if any(total % 2 for total in totals):
            amounts = [n for total in reversed(totals) for n in (total // 2, total - total // 2)]
            with graph.inserting_before(node):
                pad = graph.call_function(aten.constant_pad_nd.default, (source, amounts))
            pad.meta = {key: value for key, value in node.meta.items() if key != "val"}
            padded = _requantized(graph, pad, source.args[1:], before=node)
            node.args = tuple({**given.kwargs, "input": padded, "padding": "valid"}.values())
            node.kwargs = {}
            yield node, "its uneven padding is made a quantized op, or Arm would not take it"


def _requantized(graph: fx.Graph, value: fx.Node, grid: Any, before: fx.Node) -> fx.Node:
    with graph.inserting_before(before):
        return graph.call_function(_DEQUANTIZE, (graph.call_function(_QUANTIZE, (value, *grid)), *grid))
