"""Which ops the Cortex-M passes may be given, and which of their results count as taken."""

import torch
from executorch.backends.cortex_m.utils import skips_quantized_max_pool2d
from torch import fx

from hetq.ir import ops
from hetq.ir.program import leaves
from hetq.upstream.arm_annotations import is_quantized

_KEPT_ON_INTEGERS = ops.MOVES | {"cat", "repeat", "flip", "full", "clamp"}
"""The passes leave these to portable kernels, on int8. A ReLU that cannot fuse becomes the clamp."""


def why_not(node: fx.Node) -> str | None:
    """The passes raise on a convolution or a pool that they cannot convert, and name no node."""
    op = ops.family_of(node.target).lstrip("_").removesuffix("_with_indices")
    if isinstance(node.target, torch._ops.HigherOrderOperator):
        return "Cortex-M's passes do not lower control flow"
    if not is_quantized(node):
        return f"Cortex-M's quantizer leaves {op} in float here, and its kernels take only integers"
    if op == "max_pool2d" and skips_quantized_max_pool2d(node):
        return "Cortex-M's max_pool2d kernel has no dilation and no ceil_mode"
    return None


def is_kernel(node: fx.Node) -> bool:
    if ops.name_of(node.target).startswith("edge.cortex_m."):
        return True
    results = leaves(node.meta.get("val"))
    integers = all(getattr(result, "dtype", None) == torch.int8 for result in results)
    return integers and ops.family_of(node.target) in _KEPT_ON_INTEGERS
