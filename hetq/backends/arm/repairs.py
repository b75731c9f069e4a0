"""Rewrites of a graph around what Arm's lowering gets wrong."""

from collections.abc import Iterator
from operator import attrgetter
from typing import Any

import torch
from torch import fx

from hetq.ir import ops

aten = torch.ops.aten
_QUANTIZE = torch.ops.quantized_decomposed.quantize_per_tensor.default
_DEQUANTIZE = torch.ops.quantized_decomposed.dequantize_per_tensor.default


_BATCH_NORMS = (
    aten.batch_norm.default,
    ops.resolve("aten._native_batch_norm_legit_no_training.default"),
)
_PADDED_BY_NAME = {op.padding: op.default for op in (aten.conv1d, aten.conv2d, aten.conv3d)}
_POOLS = (aten.avg_pool2d.default, aten.adaptive_avg_pool2d.default)


def rewrite(module: fx.GraphModule) -> list[tuple[fx.Node, str]]:
    _linearize(module)
    return [*_pad_explicitly(module), *convolve_batch_norms(module)]


def repair(module: fx.GraphModule) -> list[tuple[fx.Node, str]]:
    _round_pools(module.graph)
    return list(_unfuse_activations(module.graph))


def is_grouped_deconvolution(node: Any) -> bool:
    return node.target == aten.conv_transpose2d.input and len(node.args) > 6 and node.args[6] > 1


def convolve_batch_norms(module: fx.GraphModule) -> Iterator[tuple[fx.Node, str]]:
    """With no convolution to fold into, Arm quantizes the variance and looks up its root.

    So give it one that changes nothing. torchao cannot fold into a grouped transposed one.
    """
    graph = module.graph
    for node in [node for node in graph.nodes if node.target in _BATCH_NORMS]:
        source = node.args[0]
        value = source.meta["val"]
        folds = (
            source.op == "call_function" and "conv" in str(source.target) and len(source.users) == 1
        )
        folds = folds and not is_grouped_deconvolution(source)
        if folds or node.args[5] is True or value.dim() not in (3, 4):
            continue
        channels, ones = value.shape[1], [1] * (value.dim() - 2)
        identity = torch.ones(channels, 1, *ones, dtype=value.dtype)
        module.register_parameter(f"{node.name}_ones", torch.nn.Parameter(identity, False))
        with graph.inserting_before(node):
            weight = graph.get_attr(f"{node.name}_ones")
            op = aten.conv1d.default if value.dim() == 3 else aten.conv2d.default
            conv = graph.call_function(
                op, (source, weight, None, ones, [0] * len(ones), ones, channels)
            )
        weight.meta["val"] = value.fake_mode.from_tensor(identity, static_shapes=True)
        conv.meta = {**node.meta, "val": value}
        node.update_arg(0, conv)
        yield node, "it is made a depthwise convolution, as Arm would quantize its variance"


def _linearize(module: fx.GraphModule) -> None:
    """Arm's quantizer fails on an addmm of weights, which is how GPT-2 writes a linear layer."""
    for node in module.graph.find_nodes(op="call_function", target=aten.addmm.default):
        bias, source, weight = node.args
        if bias.op == weight.op == "get_attr" and bias.meta["val"].dim() == 1 and not node.kwargs:
            turned = torch.nn.Parameter(attrgetter(weight.target)(module).t().contiguous(), False)
            module.register_parameter(f"{node.name}_weight", turned)
            with module.graph.inserting_before(node):
                held = module.graph.get_attr(f"{node.name}_weight")
            held.meta = {**weight.meta, "val": weight.meta["val"].t().contiguous()}
            node.target, node.args = aten.linear.default, (source, held, bias)
            if not weight.users:
                module.graph.erase_node(weight)


def _round_pools(graph: fx.Graph) -> None:
    """TOSA rounds an average to its input's grid, whatever the output's. Make the graph say so."""
    for node in list(graph.nodes):
        if node.target in _POOLS and node.args[0].target == _DEQUANTIZE:
            grid = node.args[0].args[1:]
            for user in list(node.users):
                if user.target == _QUANTIZE and user.args[1:] != grid:
                    user.update_arg(0, _requantized(graph, node, grid, before=user))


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


def _pad_explicitly(module: fx.GraphModule) -> Iterator[tuple[fx.Node, str]]:
    """Uneven "same" padding becomes a pad op only after quantizing, which leaves it in float."""
    graph = module.graph
    for node in [node for node in graph.nodes if node.target in _PADDED_BY_NAME]:
        named: Any = node.normalized_arguments(module, normalize_to_only_use_kwargs=True)
        given = named.kwargs
        kernel = given["weight"].meta["val"].shape[2:]
        dilation = list(given["dilation"]) * len(kernel)
        totals = [step * (size - 1) for size, step in zip(kernel, dilation, strict=False)]
        source, padding = given["input"], [t // 2 * (given["padding"] == "same") for t in totals]
        if given["padding"] == "same" and any(total % 2 for total in totals):
            amounts = [n for total in reversed(totals) for n in (total // 2, total - total // 2)]
            with graph.inserting_before(node):
                pad = graph.call_function(aten.constant_pad_nd.default, (source, amounts))
            pad.meta = {**node.meta, "val": aten.constant_pad_nd(source.meta["val"], amounts)}
            source, padding = pad, [0] * len(kernel)
            yield node, "its uneven padding is made an op of its own, or Arm would not take it"
        node.target, node.kwargs = _PADDED_BY_NAME[node.target], {}
        node.args = tuple({**given, "input": source, "padding": padding}.values())


def _requantized(graph: fx.Graph, value: fx.Node, grid: Any, before: fx.Node) -> fx.Node:
    with graph.inserting_before(before):
        return graph.call_function(
            _DEQUANTIZE, (graph.call_function(_QUANTIZE, (value, *grid)), *grid)
        )
