"""Running a `.pte` with the user's own command, by the conventions of `executor_runner`."""

import os
import shlex
import shutil
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from hetq.errors import HetqError, InputError, Superseded
from hetq.files import scratch_space

CommandSource = str | Sequence[str | os.PathLike[str]]

_LAST_WORDS = 2000
_TIMED_RUNS = 5


class CommandFailed(HetqError):
    """`output` is the end of what it printed."""

    def __init__(self, message: str, output: str) -> None:
        super().__init__(f"{message}\n{output}".strip())
        self.message, self.output = message, output


@dataclass(frozen=True)
class Command:
    words: tuple[str, ...]

    @staticmethod
    def parse(source: CommandSource) -> "Command":
        """Text is split into words as a shell would, but no shell runs it."""
        try:
            split = (
                shlex.split(source, posix=os.name != "nt") if isinstance(source, str) else source
            )
        except ValueError as error:
            raise InputError(f"Cannot read the command to run with: {error}.") from None
        if not (words := tuple(os.fspath(word) for word in split)):
            raise InputError("The command to run with is empty.")
        if not shutil.which(words[0]):
            raise InputError(f"Cannot run with {words[0]}: there is no such executable file.")
        return Command(words)

    @property
    def name(self) -> str:
        """For labels. Its arguments may hold paths and secrets, and reports are passed around."""
        return Path(self.words[0]).name

    @contextmanager
    def holding(self, pte: bytes, timeout: float, wanted: Callable[[], bool]) -> Iterator["Visit"]:
        with tempfile.TemporaryDirectory(prefix="hetq-run-") as folder:
            if "," in folder:
                raise InputError("--inputs cannot hold a path with a comma. Set another TMPDIR.")
            with scratch_space():
                Path(folder, "model.pte").write_bytes(pte)
            yield Visit(self, Path(folder), timeout, wanted)


@dataclass(frozen=True)
class Visit:
    """Calls of the command on one program, which lies in `folder`."""

    command: Command
    folder: Path
    timeout: float
    wanted: Callable[[], bool]

    def outputs(self, inputs: Sequence[bytes], sizes: Mapping[int, int | None]) -> dict[int, bytes]:
        """`sizes` has the bytes of each output to read, by position, or None if they vary."""
        self._call(inputs)
        return {position: self._output(position, size) for position, size in sizes.items()}

    def etdump(self, inputs: Sequence[bytes]) -> Path | None:
        """None if the command runs the program, but records none."""
        file = self.folder / "model.etdump"
        try:
            self._call(inputs, f"--etdump_path={file}", f"--num_executions={_TIMED_RUNS}")
        except CommandFailed:
            # A runner that was built without the event tracer refuses the flag.
            self._call(inputs)
            return None
        return file if file.is_file() else None

    def _call(self, inputs: Sequence[bytes], *more: str) -> None:
        files = [self.folder / f"input-{position}.bin" for position in range(len(inputs))]
        with scratch_space():
            for stale in self.folder.glob("output-*.bin"):
                stale.unlink()
            for file, content in zip(files, inputs, strict=True):
                file.write_bytes(content)
        flags = (
            f"--model_path={self.folder / 'model.pte'}",
            f"--inputs={','.join(map(str, files))}",
            f"--output_file={self.folder / 'output'}",
        )
        if (status := self._run([*self.command.words, *flags, *more])) > 0:
            raise self._failed(f"exited with status {status}")
        if status < 0:
            raise self._failed(f"crashed: {signal.strsignal(-status)}")

    def _run(self, words: Sequence[str]) -> int:
        try:
            with (self.folder / "log").open("wb") as log:
                process = subprocess.Popen(words, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        except OSError as error:
            raise self._failed(f"could not be started: {error.strerror}") from None
        end = time.monotonic() + self.timeout
        try:
            while time.monotonic() < end:
                with suppress(subprocess.TimeoutExpired):
                    return process.wait(0.1)
                if not self.wanted():
                    raise Superseded
        finally:
            _stop(process)
        raise self._failed(
            f"did not finish in {self.timeout:.0f} s, and was stopped. HETQ_TIMEOUT allows longer"
        )

    def _output(self, position: int, size: int | None) -> bytes:
        if not (file := self.folder / f"output-{position}.bin").is_file():
            raise self._failed(
                f"wrote no {file.name}. It must write each output after --output_file"
            )
        if size not in (None, written := file.stat().st_size):
            raise self._failed(f"wrote {written:,} bytes to {file.name}, which must have {size:,}")
        return file.read_bytes()

    def _failed(self, how: str) -> CommandFailed:
        said = b""
        with suppress(OSError), (self.folder / "log").open("rb") as log:
            log.seek(max(0, log.seek(0, os.SEEK_END) - _LAST_WORDS))
            said = log.read()
        message = f"The command {self.command.name} {how}."
        return CommandFailed(message, said.decode(errors="replace").strip())


def _stop(process: subprocess.Popen[bytes]) -> None:
    """With all that it started, such as a script's ssh."""
    if process.poll() is None:
        children = psutil.Process(process.pid).children(recursive=True)
        process.kill()
        for child in children:
            with suppress(psutil.Error):
                child.kill()
        process.wait()
