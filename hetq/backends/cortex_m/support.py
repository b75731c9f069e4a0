"""Which ops the Cortex-M passes may be given, and which of their results count as taken."""

import operator
from typing import Any

import torch
from executorch.backends.cortex_m.utils import skips_quantized_max_pool2d
from torch import fx
from torch.fx.experimental.symbolic_shapes import has_free_symbols

from hetq.ir import ops
from hetq.trees import leaves
from hetq.upstream.arm.annotations import is_quantized

_KEPT_ON_INTEGERS = ops.MOVES | {"cat", "repeat", "flip", "full", "clamp"}
"""The passes leave these to portable kernels, on int8. An unfused ReLU becomes the clamp."""


def why_not(node: fx.Node) -> str | None:
    """The passes raise on a convolution or a pool that they cannot convert, and name no node."""
    op = ops.family_of(node.target).lstrip("_").removesuffix("_with_indices")
    if ops.name_of(node.target).startswith("higher_order."):
        return "Cortex-M's passes do not lower control flow"
    if not is_quantized(node) or not all(map(_holds_integers, leaves(node.args[0]))):
        return f"Cortex-M's quantizer leaves {op} in float here, and its kernels take only integers"
    if op == "max_pool2d" and skips_quantized_max_pool2d(node):
        return "Cortex-M's max_pool2d kernel has no dilation and no ceil_mode"
    if op == "avg_pool2d" and len({*map(_grid, (node.args[0], *node.users))}) > 1:
        return "Cortex-M's avg_pool2d kernel cannot give its output a scale of its own"
    if op in ("convolution", "avg_pool2d") and has_free_symbols(node.meta["val"]):
        return f"Cortex-M's {op} kernel needs a static shape, to size its scratch buffer"
    return None


def _holds_integers(source: Any) -> bool:
    """An op that hetq keeps in float still has the quantizer's mark, but no q/dq nodes."""
    if not isinstance(source, fx.Node):
        return True
    if source.op != "call_function":
        return False
    if source.target is operator.getitem:
        return _holds_integers(source.args[0])
    return ops.family_of(source.target) in ops.DEQUANTIZE or not why_not(source)


def _grid(node: Any) -> tuple[Any, ...] | None:
    is_qdq = node.op == "call_function" and ops.family_of(node.target) in ops.QDQ
    return tuple(node.args[1:3]) if is_qdq else None


def is_kernel(node: fx.Node) -> bool:
    if ops.name_of(node.target).startswith("edge.cortex_m."):
        return True
    results = leaves(node.meta.get("val"))
    integers = all(getattr(result, "dtype", None) == torch.int8 for result in results)
    return integers and ops.family_of(node.target) in _KEPT_ON_INTEGERS
