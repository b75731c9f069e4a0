"""Puts the NPU's rounding back into each delegate's ops, which are run as its simulation.

Qualcomm's passes fold q/dq nodes into metadata, and the NPU computes floats in 16 bits.

    before:  x{grid} → conv{grid} → erf
    after:   x → q → dq → conv → q → dq → erf → to(float16) → to(float32)
"""

from collections.abc import Mapping
from typing import Any

import torch
from executorch.backends.qualcomm.utils.constants import (
    QCOM_QUANT_ATTRS,
    QCOM_QUANTIZED_IO,
    QCOM_REQUANTIZE,
)
from torch import fx
from torch.export import ExportedProgram

from hetq.backends.qnn.editing import after, delegate_calls, rename_outputs, retyped
from hetq.ir import ops
from hetq.upstream.torch_names import edge_ops

_QUANTIZE = edge_ops().quantized_decomposed.quantize_per_tensor.default
_DEQUANTIZE = edge_ops().quantized_decomposed.dequantize_per_tensor.default
_CAST = ops.resolve("edge.aten._to_copy.default")
_GRID = "scale", "zero_point", "quant_min", "quant_max", "dtype"


def restore(program: ExportedProgram) -> None:
    for body in delegate_calls(program).values():
        for node in list(body.graph.nodes):
            if getattr(node.meta.get("val"), "dtype", None) != torch.float32 or node.op == "output":
                continue
            if isinstance(node.meta.get(QCOM_QUANT_ATTRS, {}).get("scale"), float):
                _round_to_grid(node)
            elif _makes_new_floats(node):
                _round_to_half(node)
        rename_outputs(body)


def _round_to_grid(node: fx.Node) -> None:
    readers, integer_end = list(node.users), node.meta.get(QCOM_QUANTIZED_IO)
    grid = _grid(node.meta[QCOM_QUANT_ATTRS])
    if integer_end and node.op == "placeholder":
        integers = retyped(node, integer_end)
    else:
        integers = after(node, _QUANTIZE, grid, grid[-1])
    floats = after(integers, _DEQUANTIZE, grid, torch.float32)
    for reader in readers:
        value = integers if integer_end and reader.op == "output" else floats
        if other := node.meta.get(QCOM_REQUANTIZE, {}).get(reader.name):
            own = _grid(other)
            value = after(after(floats, _QUANTIZE, own, own[-1]), _DEQUANTIZE, own, torch.float32)
        reader.replace_input_with(node, value)
    if not floats.users:
        node.graph.erase_node(floats)


def _grid(attributes: Mapping[str, Any]) -> list[Any]:
    return [attributes[key] for key in _GRID]


def _makes_new_floats(node: fx.Node) -> bool:
    """Not a weight's scales, or values that are only dequantized or moved."""
    if node.op == "call_function":
        return ops.family_of(node.target) not in ops.QDQ | ops.MOVES
    return any(ops.family_of(u.target) not in ops.QDQ for u in node.users if u.op != "output")


def _round_to_half(node: fx.Node) -> None:
    readers = list(node.users)
    half = after(node, _CAST, (), torch.float16, dtype=torch.float16)
    single = after(half, _CAST, (), torch.float32, dtype=torch.float32)
    for reader in readers:
        reader.replace_input_with(node, single)
