"""A worker process: it runs the calls that arrive on its standard input, one at a time."""

import ctypes
import gc
import os
import pickle
import queue
import sys
import threading
import traceback
from collections.abc import Callable, Hashable, Iterator
from contextvars import ContextVar, copy_context
from types import SimpleNamespace
from typing import Any, TypeVar

import psutil

from hetq.errors import HetqError
from hetq.frames import roomy

T = TypeVar("T")
_stop = threading.Event()
_held = threading.local()
_GROWTH = 300 << 20
client = os.getpid()
"""The process that this one works for."""
replying = ContextVar("replying", default=False)
"""Whether an outcome is being pickled for that process, which shares this one's files."""


class Stopped(BaseException):
    """Unwinds a job that is no longer wanted. Backends catch `Exception`, so it is not one."""


def checkpoint() -> None:
    """Called by long jobs wherever they can safely stop."""
    if _stop.is_set():
        raise Stopped


def held(key: Hashable, make: Callable[[], T]) -> T:
    """What `make` gives, kept for the next job with this key until the worker falls idle."""
    if (entry := getattr(_held, "entry", None)) is None or entry[0] != key:
        entry = _held.entry = None
        entry = _held.entry = key, make()
    return entry[1]


def let_go() -> None:
    _held.entry = None


class WarmUp:
    """A job that does nothing, so that a process is started for it."""

    background = True

    def __call__(self) -> None:
        return None


def pickled(value: Any) -> list[bytes]:
    """In pieces, among which a large `bytes` object is itself and not a copy."""
    pieces: list[Any] = []
    pickle.dump(value, SimpleNamespace(write=pieces.append), pickle.HIGHEST_PROTOCOL)
    # That is how a large numpy array comes, and it has no length.
    pieces = [p.raw() if isinstance(p, pickle.PickleBuffer) else p for p in pieces]
    return pieces


def send(pipe: Any, pieces: list[bytes]) -> None:
    pipe.write(sum(map(len, pieces)).to_bytes(8, "little"))
    pipe.writelines(pieces)
    pipe.flush()


def receive(pipe: Any) -> bytes:
    header = pipe.read(8)
    message = pipe.read(size := int.from_bytes(header, "little"))
    if len(header) < 8 or len(message) < size:
        raise EOFError
    return message


def prepare() -> Callable[[], None]:
    """Imports the stack. Gives what to call after each job."""
    global client
    client = int(sys.argv[1])
    # torch imports this GPU compiler if it is there, at a cost in time and memory.
    sys.modules["triton"] = None  # type: ignore[assignment]
    gc.disable()
    from hetq.jobs.preload import load_stack

    tidy = load_stack()
    gc.freeze()
    # Tracing makes many small objects and few cycles; look for those between jobs.
    gc.set_threshold(2_000_000, 20, 20)
    gc.enable()
    return tidy


def serve(tidy: Callable[[], None] | None = None) -> None:
    """`tidy` is what `prepare` gave, if that has been called."""
    # Backends print, from Python and from native code; none of it may reach the replies.
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    if hasattr(os, "nice"):
        os.nice(12)  # the server and the browser come first
    jobs: queue.SimpleQueue[bytes] = queue.SimpleQueue()

    def listen() -> None:
        try:
            while True:
                if message := receive(requests):
                    _stop.clear()
                    jobs.put(message)
                else:
                    _stop.set()
        finally:
            os._exit(0)  # the parent is gone

    threading.Thread(target=listen, daemon=True).start()
    tidy = tidy or prepare()
    for message in _with_collections_between(jobs):
        send(replies, pickled(("started",)))
        reply = _answer(message)
        sys.stdout.flush()
        send(replies, reply)
        del message, reply
        tidy()


def _with_collections_between(jobs: queue.SimpleQueue[bytes]) -> Iterator[bytes]:
    """Yield each job, and free the cycles that it leaves, which hold its weights.

    In a worker that has seen many models, a collection takes longer than a small job.
    So it is put off until the worker has grown, or falls idle.
    """
    # glibc keeps what is freed, as the pool has asked it to.
    give_back = getattr(ctypes.CDLL(None) if sys.platform == "linux" else None, "malloc_trim", int)
    size = least = _own_bytes()
    littered = False
    while True:
        try:
            yield jobs.get(timeout=1 if littered else None)
        except queue.Empty:
            let_go()
        else:
            littered = True
            if _own_bytes() < size + _GROWTH:
                continue
        gc.collect()
        if _own_bytes() > least + _GROWTH:  # or the next edit would wait for new pages
            give_back(0)
        size, littered = _own_bytes(), getattr(_held, "entry", None) is not None


def _own_bytes() -> int:
    """Without the mapped files, which no collection would free."""
    memory = psutil.Process().memory_info()
    return memory.rss - getattr(memory, "shared", 0)


def _answer(message: bytes) -> list[bytes]:
    try:
        checkpoint()
        outcome, own = pickle.loads(message)(), copy_context()
        own.run(replying.set, True)
        return own.run(pickled, ("result", outcome))
    except Stopped:
        return pickled(("stopped",))
    except HetqError as error:
        return pickled(("error", error))
    except (Exception, SystemExit):
        # The exception itself may not survive pickling.
        return pickled(("error", RuntimeError(traceback.format_exc())))


if __name__ == "__main__":
    # Jobs import this module by its name; they must share its stop flag.
    from hetq.jobs import worker

    roomy(worker.serve)
