"""Registers the Cortex-M kernels, and lets their Python references run a dilated convolution.

The references convolve in int32, for which torch has no dilated kernel. CMSIS-NN has one.
"""

from types import SimpleNamespace
from typing import Any

import torch
from executorch.backends.cortex_m.ops import operators
from torch.nn import functional


def _conv2d(*tensors: torch.Tensor, **geometry: Any) -> torch.Tensor:
    """Exact, as float64 holds every sum that int32 does."""
    return functional.conv2d(*(each.double() for each in tensors), **geometry).to(tensors[0].dtype)


operators.F = SimpleNamespace(**{**vars(functional), "conv2d": _conv2d})
