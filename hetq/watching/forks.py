"""Work in a copy of the script's process, which has all of its objects and can disturb none.

A copy prints nothing, logs nothing, and ends without running the script's clean-up.
"""

import gc
import logging
import os
import pickle
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from hetq.files import write_atomically

CAN_FORK = hasattr(os, "fork")
_LOCK, _STATUS = "lock", "status"
_TO_HEAR = 30
"""Seconds that a copy waits to be told how its process died."""


def patience() -> int:
    """The seconds that one step of a copy's work may take."""
    return max(1, round(float(os.environ.get("HETQ_TIMEOUT") or 600)))


def fork(folder: Path, work: Callable[[], None]) -> None:
    """Does not wait. The copy holds the folder's lock for as long as it lives."""
    if not CAN_FORK:
        return
    import fcntl

    with (folder / _LOCK).open("ab") as lock:
        fcntl.flock(lock, fcntl.LOCK_SH)
        if process := os.fork():
            threading.Thread(target=_reap, args=[process], daemon=True).start()
            return
        try:
            _withdraw(folder)
            work()
        finally:
            os._exit(0)


def wait_for_forks(folder: Path, status: int = 0) -> None:
    """`status` is that of the process that they are copies of."""
    write_atomically(folder / _STATUS, str(status).encode(), sync=False)
    if CAN_FORK:
        import fcntl

        with (folder / _LOCK).open("ab") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)


@contextmanager
def standing_by(folder: Path, work: Callable[[bool], None]) -> Iterator[None]:
    """A copy from before the block does the work, but only if this process dies inside it.

    `work` is told whether that was its own doing. A killed one may have hung or filled the memory.
    """
    news, tell = os.pipe()

    def wait() -> None:
        os.close(tell)
        if not os.read(news, 1):
            signal.alarm(_TO_HEAR)
            while not (folder / _STATUS).exists():
                time.sleep(0.02)
            status = int((folder / _STATUS).read_text())
            work(-status not in (signal.SIGINT, signal.SIGTERM, signal.SIGKILL))

    try:
        fork(folder, wait)
        yield
    finally:
        os.write(tell, b".")
        os.close(tell)
        os.close(news)


def attempt(work: Callable[[Callable[[Any], None]], Any]) -> Any:
    """Runs `work` in a further copy. It gives what that returned, or last passed to its argument.

    None if the copy died or hung before either.
    """
    news, tell = os.pipe()
    if not (process := os.fork()):
        try:
            signal.alarm(patience())

            def answer(value: Any) -> None:
                with os.fdopen(tell, "wb") as pipe:
                    pickle.dump(value, pipe)
                os._exit(0)

            answer(work(answer))
        finally:
            os._exit(1)
    os.close(tell)
    with os.fdopen(news, "rb") as pipe:
        said = pipe.read()
    _reap(process)
    return pickle.loads(said) if said else None


def _reap(process: int) -> None:
    with suppress(ChildProcessError):
        os.waitpid(process, 0)


def _withdraw(folder: Path) -> None:
    import resource

    import torch

    gc.freeze()  # collecting one of the script's files would write its buffer a second time
    logging.disable()
    nowhere = os.open(os.devnull, os.O_RDWR)
    for stream in (0, 1, 2):
        os.dup2(nowhere, stream)
    sys.stdout = sys.stderr = os.fdopen(nowhere, "w")
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGALRM):
        signal.signal(number, signal.SIG_DFL)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    sys.path[:] = map(os.path.abspath, sys.path)
    os.chdir(folder)
    torch.set_num_threads(1)  # the pool's threads were not copied
