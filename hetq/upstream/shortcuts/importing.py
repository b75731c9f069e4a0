"""Importing ExecuTorch without its two slowest steps, which take a third of the time.

It parses its table of operators in pure Python, and imports torch's compiler for one rare pass.
"""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from importlib import import_module
from types import ModuleType
from typing import Any

from hetq.upstream.patching import Misfit, wrapped

_COMPILER = "torch._inductor.fx_passes.post_grad"


class _Later(ModuleType):
    """Stands in for the compiler's module while one function is taken from it."""

    @staticmethod
    def decompose_auto_functionalized(graph: Any) -> None:
        """It also drops unused attributes, and otherwise does nothing."""
        if any(
            "auto_functionalized" in str(node.target) or (node.op == "get_attr" and not node.users)
            for node in graph.nodes
        ):
            import_module(_COMPILER).decompose_auto_functionalized(graph)


@contextmanager
def quickly() -> Iterator[None]:
    with ExitStack() as stack:
        with suppress(ImportError, Misfit):
            from ruamel.yaml import YAML
            from yaml import CSafeLoader, load

            stack.enter_context(wrapped(YAML, "load", lambda _, own, text: load(text, CSafeLoader)))
        import_module("torch.export")
        if sys.modules.setdefault(_COMPILER, later := _Later(_COMPILER)) is later:
            with suppress(ImportError):
                import_module("torch.export._remove_auto_functionalized_pass")
            del sys.modules[_COMPILER]
        yield
