"""Adapters for ExecuTorch backends. They import torch only when asked to quantize or lower."""

from hetq.backends.contract import (
    Backend,
    BackendOptions,
    DelegateCode,
    Log,
    ObserverOptions,
    StaticOptions,
)

__all__ = ["Backend", "BackendOptions", "DelegateCode", "Log", "ObserverOptions", "StaticOptions"]
