"""Values whose tensors are in a file, known by its hash. A job carries only the reference."""

import math
import mmap
import os
import pickle
import shutil
import tempfile
import threading
import uuid
import weakref
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import psutil
import torch
import xxhash

from hetq.files import scratch_space
from hetq.jobs import worker
from hetq.trees import map_leaves

_ALIGNMENT = 64
_PREFIX = "hetq-scratch-"
"""Before the number of the process that owns a folder or a file."""
_read_only = weakref.WeakSet[mmap.mmap]()


def release_pages() -> None:
    """Pages that were read count as this process's memory. They come back when read again."""
    for data in list(_read_only) if hasattr(mmap, "MADV_DONTNEED") else ():
        data.madvise(mmap.MADV_DONTNEED)


def raw(tensor: torch.Tensor) -> memoryview:
    """A tensor's bytes in row-major order, copied only if they are not so already."""
    flat = tensor.detach().contiguous().reshape(-1)
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8).numpy().data


@dataclass(frozen=True)
class _Stored:
    offset: int
    dtype: torch.dtype
    shape: tuple[int, ...]


@dataclass(frozen=True)
class Blob(Sequence[Any]):
    """The file goes when the value that `write` gave does. No reader can change it."""

    digest: str
    path: str = field(repr=False, compare=False)
    length: int = field(repr=False)
    index_at: int = field(repr=False)

    @staticmethod
    def write(values: Iterable[Any]) -> "Blob":
        path = _new_file()
        try:
            with path.open("wb", buffering=0) as file:
                return _write(values, file).owning(path)
        except BaseException:
            path.unlink(missing_ok=True)
            raise

    def owning(self, path: Path) -> "Blob":
        weakref.finalize(blob := replace(self, path=str(path)), path.unlink, missing_ok=True)
        return blob

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, position: Any) -> Any:
        """With copies of its tensors."""
        entry = _index(self.path, self.index_at)[position]
        with Path(self.path).open("rb") as file:
            return map_leaves(entry, _Stored, lambda stored: _read(file, stored))

    def read_bytes(self, position: int) -> bytes:
        """For an item that was a `memoryview`."""
        stored = _index(self.path, self.index_at)[position]
        with Path(self.path).open("rb") as file:
            file.seek(stored.offset)
            return file.read(stored.shape[0])

    def mapped(self, position: int, to_read: bool = False) -> Any:
        """With tensors that cost no memory until written to. `to_read` says that none will be."""
        with Path(self.path).open("rb") as file:
            data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
        if to_read:
            _read_only.add(data)

        def tensor(stored: _Stored) -> torch.Tensor:
            # Not views of one tensor, since a deep copy of a view copies all of its storage.
            if not (count := math.prod(stored.shape)):
                return torch.empty(stored.shape, dtype=stored.dtype)
            flat = torch.frombuffer(data, dtype=stored.dtype, count=count, offset=stored.offset)
            return flat.view(stored.shape)

        return map_leaves(_index(self.path, self.index_at)[position], _Stored, tensor)


class Parcel:
    """A blob that is pickled with its bytes, so that it can cross a network or enter the cache.

    From one of hetq's own workers to its client, only the file changes hands.
    """

    def __init__(self, blob: Blob, data: bytes | None) -> None:
        """Without `data`, the blob's file is now this parcel's."""
        self._blob, self._data, self._lock = replace(blob), data, threading.Lock()
        self._removal = None if data else weakref.finalize(self._blob, _remove, blob.path)

    @staticmethod
    def of(values: Iterable[Any]) -> "Parcel":
        with scratch_space():
            handle, path = tempfile.mkstemp(prefix=f"{_PREFIX}{worker.client}-")
        try:
            with os.fdopen(handle, "wb", buffering=0) as file:
                return Parcel(replace(_write(values, file), path=path), None)
        except BaseException:
            _remove(path)
            raise

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        with self._lock:
            if self._data:
                return Parcel, (self._blob, self._data)
            if worker.replying.get() and self._removal and self._removal.detach():
                return Parcel, (self._blob, None)
            with Path(self._blob.path).open("rb") as file:
                data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            return Parcel, (self._blob, pickle.PickleBuffer(data) if protocol > 4 else data[:])

    def unpack(self) -> Blob:
        """Moves the bytes from memory to a file of this process's own, the first time."""
        with self._lock, scratch_space():
            if self._data:
                blob = self._blob.owning(path := _new_file())
                path.write_bytes(self._data)
                self._blob, self._data = blob, None
            return self._blob


def _remove(path: str) -> None:
    Path(path).unlink(missing_ok=True)


def _write(values: Iterable[Any], file: Any) -> Blob:
    digest = xxhash.xxh3_128()

    @scratch_space()
    def append(data: Any) -> int:
        offset = file.seek(-file.tell() % _ALIGNMENT, os.SEEK_CUR)
        while data:
            data = data[file.write(data) :]
        return offset

    def store(tensor: torch.Tensor | memoryview) -> _Stored:
        if isinstance(
            tensor, memoryview
        ):  # bytes, such as a program's, whose file begins with them
            digest.update(tensor)
            return _Stored(append(tensor), torch.uint8, (len(tensor),))
        digest.update(data := raw(tensor))
        return _Stored(append(data), tensor.dtype, tuple(tensor.shape))

    index = [map_leaves(value, (torch.Tensor, memoryview), store) for value in values]
    index_at = append(pickle.dumps(index))
    digest.update(repr(index).encode())
    return Blob(digest.hexdigest(), "", len(index), index_at)


def _read(file: Any, stored: _Stored) -> torch.Tensor:
    file.seek(stored.offset)
    file.readinto(raw(tensor := torch.empty(stored.shape, dtype=stored.dtype)))
    return tensor


@lru_cache(maxsize=16)
def _index(path: str, offset: int) -> list[Any]:
    with Path(path).open("rb") as file:
        file.seek(offset)
        return pickle.load(file)


@scratch_space()
def _new_file() -> Path:
    """In this process's own folder."""
    return Path(_folder(tempfile.gettempdir()).name, uuid.uuid4().hex)


@cache
def _folder(parent: str) -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(None, f"{_PREFIX}{os.getpid()}-", parent, True)


def sweep() -> None:
    """A killed process cannot remove its files, so others do."""
    for path in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*-*"):
        owner = path.name.split("-")[2]
        if owner.isdigit() and not psutil.pid_exists(int(owner)):
            with suppress(OSError):  # another user's
                shutil.rmtree(path) if path.is_dir() else path.unlink()
