"""An executor whose processes stay warm, and may die or hang without harm to anything else."""

import atexit
import contextlib
import os
import pickle
import queue
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import Executor, Future, InvalidStateError
from dataclasses import dataclass, field
from functools import cache, partial
from typing import IO, Any

import psutil

from hetq.jobs import nursery
from hetq.jobs.job import WorkerLost
from hetq.jobs.worker import WarmUp, pickled, send

_PATIENCE = 3.0
"""Seconds that a cancelled job has to stop by itself, which is cheaper than a new process."""
_STIRRING = 0.02
"""CPU seconds between two looks at a late job, under which it is not working."""
_MOST_WORKERS = 8
_FORKS = sys.platform == "linux"


@dataclass
class _Task:
    call: Callable[[], Any]
    timeout: float | None
    background: bool
    future: Future[Any] = field(default_factory=Future)


class _Process:
    """One worker process. `events` gets its replies, and None when it is gone."""

    def __init__(self, start: Callable[[int, int, IO[bytes]], Any]) -> None:
        """`start` takes its three streams, and gives something like a `Popen`."""
        self.events: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._output = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        (stdin, requests), (replies, stdout) = os.pipe(), os.pipe()
        self._requests, self._replies = os.fdopen(requests, "wb"), os.fdopen(replies, "rb")
        try:
            self._popen = start(stdin, stdout, self._output)
        finally:
            os.close(stdin)
            os.close(stdout)
        threading.Thread(target=self._listen, daemon=True).start()

    def _listen(self) -> None:
        with contextlib.suppress(EOFError, OSError, ValueError, pickle.UnpicklingError):
            while self._replies.read(8):  # the length, which unpickling from a pipe does not need
                self.events.put(pickle.load(self._replies))
        self.events.put(None)

    def tell(self, message: list[bytes]) -> None:
        """Sends a job, or with an empty message asks the running job to stop."""
        if message and self.alive():  # or its last words are all that there is to tell
            self._output.seek(0)
            self._output.truncate()
        with contextlib.suppress(OSError):  # `events` tells of a process that is gone
            send(self._requests, message)

    def alive(self) -> bool:
        return self._popen.poll() is None

    def cpu_seconds(self) -> float:
        with contextlib.suppress(psutil.Error):
            return sum(psutil.Process(self._popen.pid).cpu_times()[:2])
        return 0.0

    def kill(self) -> None:
        with contextlib.suppress(psutil.Error):
            for child in psutil.Process(self._popen.pid).children(recursive=True):
                child.kill()
        self._popen.kill()

    def lost(self, after_seconds: float | None = None) -> WorkerLost:
        """How the process ended. Given the time that it was allowed, it is killed as hung."""
        if after_seconds is not None:
            self.kill()
        status = self._popen.wait()
        self._output.seek(max(0, self._output.seek(0, os.SEEK_END) - 2000))
        output = self._output.read().decode(errors="replace").strip()
        if after_seconds is not None:
            return WorkerLost("hung", f"hung: it gave no answer in {after_seconds:.0f} s", output)
        if status == -getattr(signal, "SIGKILL", 9):
            return WorkerLost("killed", "was killed, most likely for lack of memory", output)
        cause = signal.Signals(-status).name if status < 0 else f"exit status {status}"
        return WorkerLost("crashed", f"crashed ({cause})", output)


class Workers(Executor):
    """Runs picklable calls in worker processes, each started when it is first needed.

    A call may have a `timeout` in seconds. One that is `background` gives way to any other, and
    starts again later. A future can be cancelled even while its call runs.
    """

    def __init__(self, count: int) -> None:
        self.count = count
        self._changed = threading.Condition()
        self._waiting: list[_Task] = []
        self._running: dict[_Process, _Task] = {}
        self._threads = 0
        self._idle = 0
        self._closed = False
        self._nursery: nursery.Nursery | None = None

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        call = partial(fn, *args, **kwargs)
        task = _Task(call, getattr(fn, "timeout", None), getattr(fn, "background", False))
        with self._changed:
            if self._closed:
                raise RuntimeError("The workers have been shut down")
            self._waiting.append(task)
            if self._idle < len(self._waiting) and self._threads < self.count:
                self._threads += 1
                threading.Thread(target=self._serve, daemon=True).start()
            elif self._idle < len(self._waiting) and not task.background:
                for process, running in self._running.items():
                    if running.background:
                        process.events.put(running)
            self._changed.notify_all()
        return task.future

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        with self._changed:
            self._closed = True
            for task in (*self._waiting, *self._running.values()):
                task.future.cancel()
            for process in self._running:
                process.kill()
            if self._nursery:
                self._nursery.process.kill()
            self._changed.notify_all()

    def _start(self, *streams: Any) -> Any:
        if not _FORKS:
            return nursery.start("hetq.jobs.worker", *streams)
        with self._changed:
            if not self._nursery or self._nursery.process.poll() is not None:
                self._nursery = nursery.Nursery()
            if self._closed:
                self._nursery.process.kill()
            own = self._nursery
        return own.fork(*streams)

    def _serve(self) -> None:
        process = _Process(self._start)
        while True:
            with self._changed:
                self._idle += 1
                self._changed.wait_for(lambda: self._waiting or self._closed)
                self._idle -= 1
                if self._closed:
                    process.kill()
                    return
                task = min(self._waiting, key=lambda task: task.background)
                self._waiting.remove(task)
                if not process.alive():  # killed while idle, which is not this job's fault
                    process = _Process(self._start)
                self._running[process] = task
            with contextlib.suppress(InvalidStateError):  # cancelled just as it ended
                if not task.future.cancelled():
                    self._run(process, task)
            with self._changed:
                del self._running[process]
            if not process.alive() and not self._closed:
                process = _Process(self._start)

    def _run(self, process: _Process, task: _Task) -> None:
        try:
            process.tell(pickled(task.call))
        except Exception as error:
            task.future.set_exception(error)
            return
        task.future.add_done_callback(
            lambda future: process.events.put(task) if future.cancelled() else None
        )
        deadline, stopping, start, used = None, False, 0.0, 0.0
        while True:
            try:
                event = process.events.get(timeout=deadline and max(0, deadline - time.monotonic()))
            except queue.Empty:
                # On a busy machine a job may be slow, and yet working and within its allowance.
                before, used = used, process.cpu_seconds()
                if not stopping and before + _STIRRING < used < start + (task.timeout or 0):
                    deadline = time.monotonic() + _PATIENCE
                    continue
                event = process.lost(task.timeout or 0)
                if stopping:
                    break
            match event:
                case _Task() if event is task and not stopping:
                    process.tell([])
                    stopping = True
                    deadline = deadline and time.monotonic() + _PATIENCE
                case ("started",):
                    start = used = process.cpu_seconds()
                    allowed = _PATIENCE if stopping else task.timeout or 1e6
                    deadline = time.monotonic() + allowed
                case ("result", value):
                    return task.future.set_result(value)
                case ("error", error):
                    return task.future.set_exception(error)
                case ("stopped",):
                    break
                case WorkerLost() | None:
                    return task.future.set_exception(event or process.lost())
        if not task.future.cancelled():
            with self._changed:
                self._waiting.append(task)


@cache
def shared_workers() -> Workers:
    """One pool for all projects, so that only the first waits for the stack to import."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    workers = Workers(int(os.environ.get("HETQ_WORKERS") or min(cores or 1, _MOST_WORKERS)))
    atexit.register(workers.shutdown)
    return workers


@cache
def warm_up() -> None:
    """Starts the shared workers, without waiting for them, unless a cluster is to do the work."""
    workers = shared_workers()
    for _ in range(0 if os.environ.get("HETQ_CLUSTER") else min(workers.count, 4)):
        workers.submit(WarmUp())
