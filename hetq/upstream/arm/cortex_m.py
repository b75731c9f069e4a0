"""Registers the Cortex-M kernels, and lets their Python references run a dilated convolution.

The references convolve in int32, for which torch has no dilated kernel. CMSIS-NN has one.
"""

from types import SimpleNamespace
from typing import Any

import torch
from executorch.backends.cortex_m.ops import operators
from torch.nn import functional


def _conv2d(
    image: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor, **geometry: Any
) -> torch.Tensor:
    """Exact, as float64 holds every sum that int32 does."""
    sums = functional.conv2d(image.double(), weight.double(), bias.double(), **geometry)
    return sums.to(image.dtype)


operators.F = SimpleNamespace(**{**vars(functional), "conv2d": _conv2d})
