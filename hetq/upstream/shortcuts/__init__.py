"""Patches that make upstream's lowering faster, and leave its output as it is.

Each holds only within `shortcuts`. A test compares the bytes with and without.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from importlib import import_module
from types import ModuleType

from hetq.upstream.patching import Misfit, wrapped

_NAMES = ("codegen", "decomposing", "idle_work", "growth", "retracing", "unchanged", "checks")


@cache
def fitting() -> tuple[ModuleType, ...]:
    """The shortcuts whose patches all fit the installed libraries. The rest stay off."""
    found = []
    for name in _NAMES:
        try:
            module = import_module(f"{__name__}.{name}")
            with _applied(module):
                found.append(module)
        except (ImportError, AttributeError, Misfit) as error:
            print(f"The shortcut {name} is off: {error}", file=sys.stderr)
    return tuple(found)


@contextmanager
def _applied(*modules: ModuleType) -> Iterator[None]:
    with ExitStack() as stack:
        for module in modules:
            for patch in module.patches():
                stack.enter_context(patch)
        yield


@contextmanager
def shortcuts(
    checkpoint: Callable[[], None], enabled: bool = True, will_run: bool = False
) -> Iterator[None]:
    """`checkpoint` is called before each pass's retrace, where raising is safe.

    Only for a result that will be run may upstream's validation be skipped.
    """
    from executorch.exir.pass_base import _ExportPassBase

    def retrace(original: Callable[..., object], *args: object) -> object:
        checkpoint()
        return original(*args)

    chosen = (module for module in fitting() if will_run or not module.__name__.endswith(".checks"))
    with (
        _applied(*chosen if enabled else ()),
        wrapped(_ExportPassBase, "call_submodule", retrace),
    ):
        yield
