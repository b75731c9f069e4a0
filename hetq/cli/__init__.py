"""The command line. Nothing here imports torch until a model is opened."""

import hetq.upstream.no_plugins  # noqa: F401  (before any schema is built)
from hetq.cli import costs, devices, plans, watching  # noqa: F401  (adds its commands)
from hetq.cli.commands import main

__all__ = ["main"]
