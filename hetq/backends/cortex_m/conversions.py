"""Cortex-M's own quantize and dequantize kernels, in place of ExecuTorch's plain loops.

quantized_decomposed.quantize_per_tensor(x, ...)  ->  cortex_m.quantize_per_tensor(x, ...)
"""

from dataclasses import replace

import torch

import hetq.upstream.arm.cortex_m  # noqa: F401  (registers the kernels)
from hetq.ir.program import Step

_KERNELS = {
    f"edge.quantized_decomposed.{name}.default": f"edge.cortex_m.{name}.default"
    for name in ("quantize_per_tensor", "dequantize_per_tensor")
}


def with_own_kernel(step: Step) -> Step:
    """The kernels convert only between float32 and int8 or int16."""
    if step.op not in _KERNELS or step.args[5] not in (torch.int8, torch.int16):
        return step
    if step.kwargs.get("out_dtype") not in (None, torch.float32):
        return step
    return replace(step, op=_KERNELS[step.op], kwargs={})
