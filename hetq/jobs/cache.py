"""Results by a hash of all that they depend on, in memory and on disk."""

import contextlib
import os
import pickle
import sys
import threading
from collections import OrderedDict
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import platformdirs
import xxhash

from hetq.files import write_atomically
from hetq.jobs.worker import pickled

_LIBRARIES = ("torch", "torchao", "executorch", "ethos-u-vela", "tosa-tools", "numpy")


def cache_folder() -> Path:
    return Path(os.environ.get("HETQ_CACHE_DIR") or platformdirs.user_cache_dir("hetq"))


@cache
def _software() -> str:
    digest = xxhash.xxh3_128(sys.version.encode())
    for library in _LIBRARIES:
        with contextlib.suppress(PackageNotFoundError):
            digest.update(f"{library} {version(library)}".encode())
    package = Path(__file__).parents[1]
    for file in sorted(package.rglob("*.py")):
        if file.relative_to(package).parts[0] != "ui":
            digest.update(file.read_bytes())
    return digest.hexdigest()


def key_of(*parts: object) -> str:
    """A hash of values whose `repr` says all about them, and of the software's versions."""
    return xxhash.xxh3_128_hexdigest(repr((_software(), parts)).encode())


class Cache:
    """Drops what was used least recently. A damaged file is a miss; a full disk is no error."""

    def __init__(self, folder: Path, disk_bytes: int = 4 << 30, memory_bytes: int = 256 << 20):
        self._folder = folder
        self._disk_bytes = disk_bytes
        self._memory_bytes = memory_bytes
        self._memory: OrderedDict[str, tuple[Any, int]] = OrderedDict()
        self._lock = threading.Lock()
        # Prune at the first write, and then each time that a tenth of the bound has been added.
        self._unpruned = disk_bytes

    def get(self, key: str, *, disk: bool = True) -> Any:
        with self._lock:
            if key in self._memory:
                self._memory.move_to_end(key)
                return self._memory[key][0]
        if not disk:
            return None
        file = self._folder / f"{key}.result"
        try:
            stored = memoryview(file.read_bytes())
            os.utime(file)
        except OSError:
            return None
        if stored[:16] != _checksum(key, stored[16:]):
            return None
        value = pickle.loads(stored[16:])
        self._remember(key, value, len(stored))
        return value

    def put(self, key: str, value: Any) -> None:
        pieces = pickled(value)
        self._remember(key, value, size := sum(map(len, pieces)))
        with contextlib.suppress(OSError):
            self._folder.mkdir(parents=True, exist_ok=True, mode=0o700)
            file = self._folder / f"{key}.result"
            write_atomically(file, _checksum(key, *pieces), *pieces, sync=False)
            self._unpruned += size
            if self._unpruned > self._disk_bytes // 10:
                self._unpruned = 0
                self._prune()

    def _remember(self, key: str, value: Any, size: int) -> None:
        with self._lock:
            self._memory[key] = value, size
            self._memory.move_to_end(key)
            excess = sum(size for _, size in self._memory.values()) - self._memory_bytes
            while excess > 0:
                excess -= self._memory.popitem(last=False)[1][1]

    def _prune(self) -> None:
        files = []
        for file in self._folder.glob("*.result*"):
            with contextlib.suppress(FileNotFoundError):  # another process may prune too
                files.append((file.stat(), file))
        room = self._disk_bytes * 9 // 10
        for status, file in sorted(files, key=lambda entry: -entry[0].st_mtime_ns):
            room -= status.st_size
            if room < 0:
                file.unlink(missing_ok=True)


def _checksum(key: str, *pieces: bytes | memoryview) -> bytes:
    digest = xxhash.xxh3_128(key.encode())
    for piece in pieces:
        digest.update(piece)
    return digest.digest()
