"""Outcomes by their jobs' keys, in memory and on disk."""

import os
import pickle
import shutil
import sqlite3
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import cachetools
import diskcache
import platformdirs
import xxhash

from hetq.jobs.worker import pickled
from hetq.lazy import once

_LARGE = 4 << 20
"""Bytes. A smaller value is soon written."""
_PAUSE = 1.5
"""Seconds after the last large value, by when writing them is unlikely to delay an edit."""
_LATEST = 20


def cache_folder() -> Path:
    return Path(os.environ.get("HETQ_CACHE_DIR") or platformdirs.user_cache_dir("hetq"))


class Cache:
    """Drops what was used least recently. A damaged file is a miss; a full disk is no error."""

    def __init__(self, folder: Path, disk_bytes: int = 4 << 30, memory_bytes: int = 256 << 20):
        self._folder, self._disk_bytes, self._lock = folder, disk_bytes, threading.Lock()
        self._memory = cachetools.LRUCache[str, Any](memory_bytes, lambda entry: entry[1])
        self._writer, self._hurry, self._last_put = ThreadPoolExecutor(1), threading.Event(), 0.0

    def get(self, key: str, *, disk: bool = True) -> Any:
        with self._lock:
            if (entry := self._memory.get(key)) or not disk:
                return entry and entry[0]
        with self._tolerating():
            stored = memoryview(self._disk.get(key, b""))
            if stored[:16] == _checksum(key, stored[16:]):
                self._remember(key, value := pickle.loads(stored[16:]), len(stored))
                return value
        return None

    def put(self, key: str, value: Any, *, wait: bool = True) -> None:
        """Without `wait`, other caches on this folder may see it only after a `flush`."""
        pieces = pickled(value)
        self._remember(key, value, size := sum(map(len, pieces)))
        if wait or size < _LARGE:
            return self._write(key, pieces, size)
        self._last_put = now = time.monotonic()

        def later() -> None:
            while (rest := min(self._last_put + _PAUSE, now + _LATEST) - time.monotonic()) > 0:
                if self._hurry.wait(rest):
                    break
            self._write(key, pieces, size)

        with suppress(RuntimeError):  # Python is exiting
            self._writer.submit(later)

    def flush(self) -> None:
        self._hurry.set()
        with suppress(RuntimeError):  # Python is exiting, and has waited for the writer
            self._writer.submit(self._hurry.clear).result()

    def _write(self, key: str, pieces: list[bytes], size: int) -> None:
        with self._tolerating():
            whole = iter([_checksum(key, *pieces), *filter(len, pieces)])
            if size < _LARGE:
                self._disk.set(key, b"".join(whole))
            else:
                self._disk.set(key, SimpleNamespace(read=lambda _: next(whole, b"")), read=True)

    @once
    def _disk(self) -> diskcache.Cache:
        self._folder.mkdir(parents=True, exist_ok=True, mode=0o700)
        policy = {"eviction_policy": "least-recently-used", "cull_limit": 3}
        return diskcache.Cache(self._folder, timeout=5, size_limit=self._disk_bytes, **policy)

    @contextmanager
    def _tolerating(self) -> Iterator[None]:
        try:
            yield
        except (OSError, sqlite3.OperationalError, diskcache.Timeout):
            pass
        except sqlite3.DatabaseError:  # its index is damaged, so it starts afresh
            shutil.rmtree(self._folder, ignore_errors=True)
            vars(self).pop("_disk", None)

    def _remember(self, key: str, value: Any, size: int) -> None:
        with self._lock, suppress(ValueError):  # larger than the whole
            self._memory[key] = value, size


def _checksum(key: str, *pieces: bytes | memoryview) -> bytes:
    digest = xxhash.xxh3_128(key.encode())
    for piece in pieces:
        digest.update(piece)
    return digest.digest()
