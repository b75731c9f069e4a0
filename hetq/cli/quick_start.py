"""Importing this spares the command line some work, as it starts and as it ends."""

import atexit
import gc
import os
import sys
from contextlib import suppress

import hetq.upstream.no_plugins  # noqa: F401
from hetq.lazy import put_off

# Importing makes many objects and no garbage.
gc.set_threshold(100_000)
put_off("hetq.cli.show")


class Ending:
    """Taking torch apart at exit takes over a second, and only a user's own code could need it."""

    plain = False
    """Whether a command has opened a model, and ran no code of the user's for that."""
    status: int | None = None

    @classmethod
    def skip_teardown(cls) -> None:
        if cls.plain and cls.status is not None:
            with suppress(OSError, ValueError):  # which Python then reports as usual
                sys.stdout.flush()
                sys.stderr.flush()
                os._exit(cls.status)


# The first to be registered runs last, when the files are written and the workers are gone.
atexit.register(Ending.skip_teardown)
