"""The start and the end of a recording. Nothing heavy is imported before the first stage."""

import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hetq.errors import InputError
from hetq.upstream.watching.intercepting import stages_intercepted

if TYPE_CHECKING:
    from hetq.watching.recorder import Recorder

_recording = threading.Lock()


@contextmanager
def recording(folder: Path, *, keep: bool, outlives_abort: bool = False) -> Iterator[None]:
    """With `keep`, the model and its samples are saved too. `outlives_abort` if someone will read
    the folder even after this process has died."""
    if not _recording.acquire(blocking=False):
        raise InputError("This process is being watched already, and watches cannot be nested.")
    process, start, made = os.getpid(), time.monotonic(), list["Recorder"]()

    def recorder() -> "Recorder":
        if not made:
            from hetq.watching.recorder import Recorder

            made.append(Recorder(folder, start, keep, outlives_abort))
        return made[0]

    def handle(stage: str, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if os.getpid() != process:
            return original(*args, **kwargs)
        return recorder().handle(stage, original, args, kwargs)

    error = None
    try:
        with stages_intercepted(handle):
            yield
    except BaseException as raised:
        error = None if isinstance(raised, SystemExit) and not raised.code else raised
        raise
    finally:
        _recording.release()
        if os.getpid() == process and made:
            made[0].finish(error)
        elif os.getpid() == process and error:
            from hetq.seen.notes import NOTES, Journal, Notes
            from hetq.watching.failures import failure_of

            Journal(folder / NOTES).write(Notes(failure=failure_of(error)))
