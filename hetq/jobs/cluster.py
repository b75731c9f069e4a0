"""An executor that runs jobs on a Dask cluster, with which it shares no file system.

A job travels with only the digests of its blobs. A worker that lacks one says so, is sent it, and
keeps it. So one that joins late, or takes the place of one that died, needs no special case.
"""

import atexit
import io
import pickle
import threading
import uuid
from collections import defaultdict
from collections.abc import Callable, Mapping
from concurrent.futures import Executor, Future, InvalidStateError
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

from distributed import Client, KilledWorker
from distributed.comm import resolve_address

from hetq.errors import HetqError, InputError
from hetq.jobs import outpost
from hetq.jobs.blobs import Blob
from hetq.jobs.job import WorkerLost, software
from hetq.jobs.pool import shared_workers

_PIECE = 32 << 20
_PATIENCE = 10
"""Seconds for a named cluster to answer, and to have a worker."""
_MOST_FAILED_SENDS = 3


class Cluster(Executor):
    """`options` are those of `Client.submit`, such as `resources`."""

    def __init__(self, client: Client, options: Mapping[str, Any] = {}) -> None:
        self._client, self._options, self._name = client, options, uuid.uuid4().hex
        self._sending = defaultdict[str, threading.Lock](threading.Lock)
        self._files = defaultdict[str, set[str]](set)
        """By digest, the files here of the blobs that workers may hold."""
        self._lock = threading.Lock()

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        if getattr(fn, "stays_here", False):
            return shared_workers().submit(fn, *args, **kwargs)
        future, call = Future[Any](), partial(fn, *args, **kwargs)

        def carry() -> None:
            with suppress(InvalidStateError):  # cancelled meanwhile
                try:
                    future.set_result(self._run(call, future))
                except BaseException as error:
                    future.set_exception(error)

        threading.Thread(target=carry, daemon=True).start()
        return future

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Takes the blobs off the workers. The client stays open."""
        self._tell_all(outpost.forget, self._name, None)

    def _run(self, call: partial[Any], future: Future[Any]) -> Any:
        pickled, blobs = _without_blobs(call)
        self._keep(blobs)
        how = getattr(call.func, "timeout", None), getattr(call.func, "background", False)
        errand = outpost.Errand(self._name, software(), frozenset(blobs), *how, pickled)
        options, failures = {**self._options, "priority": -errand.background}, 0
        while not future.cancelled():
            match self._ask(errand, options, future):
                case "result", outcome:
                    return pickle.loads(outcome)
                case "error", error:
                    raise error
                case "lacks", address:
                    try:
                        self._send(address, blobs)
                    except (OSError, KeyError) as error:  # that worker is gone
                        if (failures := failures + 1) == _MOST_FAILED_SENDS:
                            raise HetqError(f"Cannot reach the worker {address}.") from error
                    else:
                        options = {"allow_other_workers": True} | options | {"workers": [address]}

    def _ask(self, errand: outpost.Errand, options: Mapping[str, Any], future: Future[Any]) -> Any:
        name = f"hetq-{uuid.uuid4().hex}"

        def stop() -> None:
            task.cancel()
            self._tell_all(outpost.stop, name)

        def if_cancelled(_: Future[Any]) -> None:
            if future.cancelled() and not task.done():
                threading.Thread(target=stop, daemon=True).start()

        try:
            task = self._client.submit(outpost.run, name, errand, key=name, **options)
            future.add_done_callback(if_cancelled)
            return task.result()
        except KilledWorker as error:
            raise WorkerLost("killed", "was lost to the cluster each time", str(error)) from None
        except Exception as error:
            raise HetqError(
                f"The cluster could not run a job: {type(error).__name__}: {error}\n"
                "Its scheduler and workers must be running, and have hetq installed."
            ) from error

    def _send(self, address: str, blobs: Mapping[str, Blob]) -> None:
        def there(function: Callable[..., Any], *args: Any) -> Any:
            return self._client.run(function, self._name, *args, workers=[address])[address]

        with self._sending[address]:  # another job may be sending the same
            for digest in there(outpost.lacking, list(blobs)):
                size = (path := Path(blobs[digest].path)).stat().st_size
                with path.open("rb") as file:
                    for at in range(0, size, _PIECE):
                        there(outpost.store, digest, at, file.read(_PIECE), size)

    def _keep(self, blobs: Mapping[str, Blob]) -> None:
        """Has the workers drop each blob that is gone here."""
        with self._lock:
            for digest, blob in blobs.items():
                self._files[digest].add(blob.path)
            gone = [d for d, paths in self._files.items() if not any(map(_exists, paths))]
            for digest in gone:
                del self._files[digest]
            if gone:
                self._tell_all(outpost.forget, self._name, gone)

    def _tell_all(self, function: Callable[..., Any], *args: Any) -> None:
        if self._client.status == "running":
            with suppress(OSError):
                self._client.run(function, *args, on_error="ignore")


def _exists(path: str) -> bool:
    return Path(path).exists()


def _without_blobs(call: Any) -> tuple[bytes, dict[str, Blob]]:
    blobs: dict[str, Blob] = {}

    class Pickler(pickle.Pickler):
        def persistent_id(self, value: Any) -> Any:
            if type(value) is not Blob or not value.path:  # a parcel's has its bytes with it
                return None
            blobs[value.digest] = value
            return value.digest, value.length, value.index_at

    Pickler(file := io.BytesIO(), pickle.HIGHEST_PROTOCOL).dump(call)
    return file.getvalue(), blobs


@cache
def connected(address: str) -> Client:
    """One connection for all projects."""
    try:
        resolve_address(address)  # a client that fails on this takes 20 s to close
        client = Client(address, timeout=_PATIENCE, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot reach a Dask scheduler at {address}: {error}") from None
    atexit.register(client.close)
    try:
        client.wait_for_workers(1, timeout=_PATIENCE)
    except TimeoutError:
        raise InputError(f"The Dask cluster at {address} has no workers.") from None
    return client
