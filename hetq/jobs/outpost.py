"""What runs in a Dask worker: it keeps one client's blobs, and runs its jobs.

Jobs run in hetq's own processes there too. So they give the same bytes as at home, and a backend
that crashes or hangs does not take the Dask worker with it.
"""

import io
import pickle
import shutil
import threading
from collections.abc import Collection
from concurrent.futures import CancelledError, Future
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from distributed import Worker, get_worker

from hetq.errors import HetqError
from hetq.files import scratch_space
from hetq.jobs.job import software
from hetq.jobs.pool import Workers

_pools: dict[str, Workers] = {}
_running: dict[str, Future[Any]] = {}
_lock = threading.Lock()


@dataclass(frozen=True)
class Errand:
    """A call, pickled with a digest in place of each blob."""

    client: str
    software: str
    digests: frozenset[str]
    timeout: float | None
    background: bool
    call: bytes = field(repr=False)


class _Opened:
    """An errand as hetq's worker process gets it. Only that imports torch, to unpickle it."""

    def __init__(self, errand: Errand, folder: Path) -> None:
        self.timeout, self.background = errand.timeout, errand.background
        self._call, self._folder = errand.call, folder

    def __call__(self) -> bytes:
        from hetq.jobs.blobs import Blob

        def blob(fields: Any) -> Blob:
            return Blob(fields[0], str(self._folder / fields[0]), *fields[1:])

        unpickler: Any = pickle.Unpickler(io.BytesIO(self._call))
        unpickler.persistent_load = blob
        return pickle.dumps(unpickler.load()(), pickle.HIGHEST_PROTOCOL)


def run(name: str, errand: Errand) -> tuple[str, Any]:
    """A pickled "result", an "error", or the address of this worker if it "lacks" a blob."""
    worker = get_worker()
    if errand.software != software():
        return "error", HetqError(
            f"The cluster's worker {worker.address} has another version of hetq, Python, torch, "
            "torchao, ExecuTorch or numpy than this machine. Install the same ones there."
        )
    if lacking(errand.client, errand.digests, worker):
        return "lacks", worker.address
    with _lock:
        pool = _pools.setdefault(worker.address, Workers(worker.state.nthreads))
    _running[name] = future = pool.submit(_Opened(errand, _folder(errand.client, worker)))
    try:
        return "result", future.result()
    except (Exception, CancelledError) as error:
        return "error", error
    finally:
        _running.pop(name, None)


def stop(name: str) -> None:
    if future := _running.get(name):
        future.cancel()


def lacking(client: str, digests: Collection[str], dask_worker: Worker) -> list[str]:
    return [each for each in digests if not (_folder(client, dask_worker) / each).exists()]


def store(client: str, digest: str, at: int, piece: bytes, size: int, dask_worker: Worker) -> None:
    """A blob gets its name only once it is whole."""
    with scratch_space():
        (folder := _folder(client, dask_worker)).mkdir(mode=0o700, exist_ok=True)
        with (draft := folder / f"{digest}.part").open("ab" if at else "wb") as file:
            file.write(piece)
        if at + len(piece) == size:
            draft.replace(folder / digest)


def forget(client: str, digests: Collection[str] | None, dask_worker: Worker) -> None:
    """Removes these blobs, or all."""
    if digests is None:
        shutil.rmtree(_folder(client, dask_worker), ignore_errors=True)
    for digest in digests or ():
        (_folder(client, dask_worker) / digest).unlink(missing_ok=True)


def _folder(client: str, worker: Worker) -> Path:
    return Path(worker.local_directory, f"hetq-{client}")
