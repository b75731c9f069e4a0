"""Adapters for ExecuTorch backends. They import torch only when asked to quantize or lower."""

from hetq.backends.contract import (
    Backend,
    BackendOptions,
    DelegateCode,
    Log,
    ObserverOptions,
    StaticOptions,
)
from hetq.backends.kernels import KernelBackend

__all__ = [
    "Backend",
    "BackendOptions",
    "DelegateCode",
    "KernelBackend",
    "Log",
    "ObserverOptions",
    "StaticOptions",
]
