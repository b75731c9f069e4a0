"""Whose fault an exception is: a backend's only if it came out of a backend's flow."""

import re
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

_FRAMES = 8
_INSTALLED = re.compile(r"^.*[\\/](site-packages[\\/]|(?=hetq[\\/]))")


class BackendRaised(Exception):
    """Its cause came out of a backend's quantizer, partitioner or compiler."""


class OwnFault(BaseException):
    """Its cause came out of hetq's code. It passes through backends, which catch `Exception`."""


@contextmanager
def backends_turn() -> Iterator[None]:
    try:
        yield
    except (Exception, SystemExit) as error:
        raise BackendRaised from error


@contextmanager
def own_turn() -> Iterator[None]:
    """For hetq's code where a backend's flow calls back into it."""
    try:
        yield
    except BackendRaised:
        raise
    except Exception as error:
        raise OwnFault from error


def described(error: BaseException) -> str:
    """With its innermost frames, each by its file within its package, and its line."""
    frames = "".join(
        f'\n  File "{_INSTALLED.sub("", frame.filename)}", line {frame.lineno}, in {frame.name}'
        for frame in traceback.extract_tb(error.__traceback__)[-_FRAMES:]
    )
    return f"{type(error).__name__}: {str(error).strip()[:1500]}{frames}"
