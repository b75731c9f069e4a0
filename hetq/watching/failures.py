"""An exception in a script, in the user's terms. It imports no torch."""

import sysconfig
import traceback
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import FrameType

from hetq.backends.blame import described
from hetq.seen.notes import Failure
from hetq.upstream.watching.intercepting import without_own_frames

Frames = Iterable[tuple[FrameType, int]]
"""Innermost first, each with its line."""
_NOT_THE_USERS = "<", sysconfig.get_path("stdlib"), f"{Path(__file__).parents[1]}{Path('/')}"


def causes(error: BaseException) -> list[BaseException]:
    """From the first to the last. ExecuTorch wraps what a pass raises."""
    chain = [error]
    while (cause := chain[-1].__cause__) and cause not in chain:
        chain.append(cause)
    return chain[::-1]


def frames_of(error: BaseException) -> Iterator[tuple[FrameType, int]]:
    for each in causes(error):
        yield from reversed(list(traceback.walk_tb(each.__traceback__)))


def users_line(frames: Frames) -> str | None:
    for frame, line in frames:
        file = frame.f_code.co_filename
        if not file.startswith(_NOT_THE_USERS) and "-packages" not in file:
            return f"{Path(file).name}:{line}"
    return None


def failure_of(error: BaseException, stage: int | None = None) -> Failure:
    without_own_frames(error)
    if isinstance(root := causes(error)[0], SystemExit):
        return Failure(f"exited with {root.code!r}", stage, users_line(frames_of(error)))
    first = next((line.strip() for line in str(root).splitlines() if line.strip()), "")
    said = f"{type(root).__name__}: {first[:300]}".rstrip(":. ")
    return Failure(f"raised {said}", stage, users_line(frames_of(error)), described(root))
