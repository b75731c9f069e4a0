"""Place one model on several ExecuTorch backends, each with its own quantizer."""

from __future__ import annotations

from typing import TYPE_CHECKING

from hetq.errors import HetqError, InputError, Superseded
from hetq.lazy import lazy_names

if TYPE_CHECKING:
    from hetq.jobs.operators import load_operators
    from hetq.plan import Plan
    from hetq.project import Project, compose, open
    from hetq.results.result import Result
    from hetq.seen.files import inspect
    from hetq.watched import watch

__all__ = [
    "HetqError",
    "InputError",
    "Plan",
    "Project",
    "Result",
    "Superseded",
    "compose",
    "inspect",
    "load_operators",
    "open",
    "watch",
]

# Importing torch takes seconds, which `hetq --help` and a plan's errors must not wait for.
_LAZY = {
    "Plan": "hetq.plan",
    "Project": "hetq.project",
    "Result": "hetq.results.result",
    "compose": "hetq.project",
    "load_operators": "hetq.jobs.operators",
    "open": "hetq.project",
    "inspect": "hetq.seen.files",
    "watch": "hetq.watched",
}
__getattr__ = lazy_names(__name__, _LAZY)
