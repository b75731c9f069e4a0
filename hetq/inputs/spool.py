"""Samples kept on disk, so that memory does not grow with their number."""

import tempfile
import threading
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple, overload

import torch

from hetq.files import scratch_space
from hetq.ir.stored import Sample


class _Stored(NamedTuple):
    offset: int
    dtype: torch.dtype
    shape: torch.Size


class Spool(Sequence[Sample]):
    """Each read gives new tensors, so neither the source nor a reader can change a sample."""

    @scratch_space()
    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as the spool)
        weakref.finalize(self, self._file.raw.close)  # without a flush, which may fail
        self._lock = threading.Lock()
        self.size = 0
        """In bytes."""
        self._index: list[tuple[Any, ...]] = []

    @scratch_space()
    def append(self, sample: Sample) -> None:
        with self._lock:
            self._file.seek(self.size)
            self._index.append(tuple(self._write(value) for value in sample))
            self._file.flush()

    def __len__(self) -> int:
        return len(self._index)

    @overload
    def __getitem__(self, index: int) -> Sample: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[Sample]: ...
    def __getitem__(self, index: int | slice) -> Sample | Sequence[Sample]:
        if isinstance(index, slice):
            return [self[position] for position in range(len(self))[index]]
        with self._lock:
            return tuple(self._read(value) for value in self._index[index])

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process cannot reach the file, so it gets a list."""
        return list, (), None, iter(self)

    def _write(self, value: object) -> object:
        if not isinstance(value, torch.Tensor):
            return value
        stored = _Stored(self.size, value.dtype, value.shape)
        self.size += self._file.write(_bytes(value.clone(memory_format=torch.contiguous_format)))
        return stored

    def _read(self, value: Any) -> Any:
        if not isinstance(value, _Stored):
            return value
        tensor = torch.empty(value.shape, dtype=value.dtype)
        self._file.seek(value.offset)
        self._file.readinto(_bytes(tensor))
        return tensor


def _bytes(tensor: torch.Tensor) -> memoryview:
    return tensor.view(-1).view(torch.uint8).numpy().data
