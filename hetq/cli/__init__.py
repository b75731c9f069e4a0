"""The command line. Nothing here imports torch until a model is opened."""

import hetq.cli.quick_start  # noqa: F401  (before all else)
from hetq.cli import costs, devices, language, plans, recover, watching  # noqa: F401  (adds its commands)
from hetq.cli.commands import as_process, main

__all__ = ["as_process", "main"]
