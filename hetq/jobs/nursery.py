"""A process that imports the stack once, and forks each worker from itself.

Workers then share that memory, and a lost one is replaced at once. Only Linux can fork safely after
such imports.
"""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Sequence
from multiprocessing.connection import Connection
from typing import IO, Any

import psutil

from hetq.frames import roomy
from hetq.jobs import worker

_GONE = (OSError, EOFError)


def start(module: str, stdin: Any, stdout: Any, stderr: Any) -> subprocess.Popen[bytes]:
    """Not multiprocessing, whose children run the user's main script again."""
    return subprocess.Popen(
        [sys.executable, "-P", "-m", module, str(os.getpid())],
        stdin=stdin,
        stdout=stdout,
        stderr=stderr,
        env=_environment(),
        process_group=0,  # Ctrl-C is for the parent alone
    )


def _environment() -> dict[str, str]:
    return {
        # Large tensors reuse freed memory. New pages take longer to get than to fill.
        "MALLOC_MMAP_MAX_": "0",
        "MALLOC_TRIM_THRESHOLD_": str(512 << 20),
        "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",
        **os.environ,
        "PYTHONPATH": os.pathsep.join(filter(None, sys.path)),
        # A fixed hash seed keeps the order of sets, and so the compiled bytes, the same.
        "PYTHONHASHSEED": "0",
        "OMP_NUM_THREADS": "1",
        "MKL_NUM_THREADS": "1",
    }


class Nursery:
    """The parent's end."""

    def __init__(self) -> None:
        self._socket, theirs = socket.socketpair()
        self._line = Connection(os.dup(self._socket.fileno()))
        self._lock = threading.Lock()
        self._output = tempfile.TemporaryFile()  # noqa: SIM115
        with theirs:
            self.process = start(__name__, theirs, self._output, self._output)

    def fork(self, stdin: int, stdout: int, stderr: IO[bytes]) -> Any:
        """A `Forked`, after the imports. If they fail, the dead nursery, whose words it copies."""
        with self._lock:
            try:
                self._line.send(_environment())
                socket.send_fds(self._socket, [b"."], [stdin, stdout, stderr.fileno()])
                return Forked(self._line.recv(), self)
            except _GONE:
                self.process.kill()
                self.process.wait()
                self._output.seek(0)
                stderr.write(self._output.read())
                return self.process

    def status_of(self, pid: int) -> int:
        """Waits for a worker to end. Until then, no other process can have its number."""
        with self._lock, contextlib.suppress(*_GONE):
            self._line.send(pid)
            return self._line.recv()
        return -signal.SIGKILL


class Forked:
    """A worker, with what the pool needs of a `Popen`."""

    def __init__(self, pid: int, nursery: Nursery) -> None:
        self.pid, self._nursery, self._process = pid, nursery, psutil.Process(pid)
        self._status: int | None = None

    def poll(self) -> int | None:
        with contextlib.suppress(psutil.NoSuchProcess):
            if self._status is None and self._process.status() != psutil.STATUS_ZOMBIE:
                return None
        return self.wait()

    def wait(self) -> int:
        if self._status is None:
            self._status = self._nursery.status_of(self.pid)
        return self._status

    def kill(self) -> None:
        with contextlib.suppress(psutil.NoSuchProcess):
            self._process.kill()


def _serve() -> None:
    tidy, line = worker.prepare(), Connection(os.dup(0))
    with socket.socket(fileno=os.dup(0)) as channel, contextlib.suppress(*_GONE):
        while True:
            if isinstance(request := line.recv(), int):
                line.send(os.waitstatus_to_exitcode(os.waitpid(request, 0)[1]))
                continue
            streams = socket.recv_fds(channel, 1, 3)[1]
            sys.stdout.flush()
            if (pid := os.fork()) == 0:
                break
            for stream in streams:
                os.close(stream)
            line.send(pid)
        line.close()
        _become(streams, request)
        channel.close()
        worker.serve(tidy)
    os._exit(0)  # the parent is gone


def _become(streams: Sequence[int], environment: dict[str, str]) -> None:
    """As if the parent had started this process just now."""
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    os.environ.update(environment)
    os.chdir(f"/proc/{worker.client}/cwd")
    sys.path[:] = dict.fromkeys([*environment["PYTHONPATH"].split(os.pathsep), *sys.path])
    tempfile.tempdir = None


if __name__ == "__main__":
    roomy(_serve)
