"""The command line. Nothing here imports torch until a model is opened."""

from hetq.cli.commands import main

__all__ = ["main"]
