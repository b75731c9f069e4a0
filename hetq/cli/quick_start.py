"""Importing this spares the command line some work, as the app's first picture waits for it."""

import gc

import hetq.upstream.no_plugins  # noqa: F401
from hetq.lazy import put_off

# Importing makes many objects and no garbage.
gc.set_threshold(100_000)
put_off("hetq.cli.show")
