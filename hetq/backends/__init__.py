"""Adapters for ExecuTorch backends. They import torch only when asked to quantize or lower."""

from hetq.backends.contract.backend import Backend
from hetq.backends.contract.compiled import DelegateCode, Log
from hetq.backends.contract.kernels import KernelBackend
from hetq.backends.contract.options import (
    BackendOptions,
    ObserverOptions,
    StaticOptions,
    WideningOptions,
)
from hetq.backends.contract.recipe import Call
from hetq.backends.contract.scheme import Scheme, integer_scheme

__all__ = [
    "Backend",
    "BackendOptions",
    "Call",
    "DelegateCode",
    "KernelBackend",
    "Log",
    "ObserverOptions",
    "Scheme",
    "StaticOptions",
    "WideningOptions",
    "integer_scheme",
]
