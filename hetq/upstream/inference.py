"""Remembering an op's output type. torch's own cache costs as much to consult as a small op."""

from collections.abc import Hashable
from typing import Any

import torch
from torch._subclasses import FakeTensor, FakeTensorMode

_MOST = 100_000
_known: dict[Hashable, Any] = {}


class _Unkeyable(Exception):
    """A symbolic or a constant value, for which torch must really run the op."""


def _is_static(value: Any) -> bool:
    return value.constant is None and not value._has_symbolic_sizes_strides


def layout(value: Any) -> Any:
    """All that an op can tell of an argument."""
    kind = type(value)
    if kind is FakeTensor:
        if not _is_static(value):
            raise _Unkeyable
        return value.shape, value.stride(), value.dtype, value.storage_offset()
    if isinstance(value, (list, tuple)):
        # Such as a scale for each channel.
        if len(value) > 8 and set(map(type, value)) == {float}:
            return float, tuple(value)
        return tuple(map(layout, value))
    if isinstance(value, (torch.Tensor, torch.SymInt, torch.SymFloat, torch.SymBool, dict)):
        raise _Unkeyable
    return kind, value


def signature(op: Any, args: Any, kwargs: Any) -> Hashable | None:
    op = getattr(op, "_op", op) if hasattr(op, "to_out_variant") else op
    if not isinstance(op, torch._ops.OpOverload) or op._schema.is_mutable:
        return None
    if op.namespace == "quantized_decomposed" and op._opname.endswith("quantize_per_tensor"):
        args = args[0], *args[5:]  # the grid does not change the type
    try:
        return op, layout(args), tuple(kwargs), layout(tuple(kwargs.values()))
    except _Unkeyable:
        return None


def remember(key: Hashable | None, value: Any) -> None:
    if len(_known) > _MOST:
        _known.clear()
    if key and type(value) is FakeTensor and _is_static(value):
        _known[key] = layout(value)


def recall(key: Any, mode: FakeTensorMode, candidate: Any = None) -> FakeTensor | None:
    """The op's output, if it has been seen. That is `candidate` if it has the right type."""
    if (known := _known.get(key)) is None:
        return None
    fits = type(candidate) is FakeTensor and candidate.fake_mode is mode
    if fits and _is_static(candidate) and layout(candidate) == known:
        return candidate
    if key[0].is_view or known[3]:
        return None  # it must share its input's storage
    return empty(mode, *known[:3])


def empty(mode: FakeTensorMode, shape: Any, stride: Any, dtype: torch.dtype) -> FakeTensor:
    with torch._C._DisableTorchDispatch():
        meta = torch.empty_strided(shape, stride, dtype=dtype, device="meta")
    return FakeTensor(mode, meta, torch.device("cpu"))


def infer(op: Any, args: Any, kwargs: Any, mode: FakeTensorMode) -> Any:
    """The op's result on fake values."""
    key = signature(op, args, kwargs)
    if (value := recall(key, mode)) is None:
        with mode:
            remember(key, value := op(*args, **kwargs))
    return value
