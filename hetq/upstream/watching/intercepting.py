"""Intercepting a function in a module that may not have been imported yet. It imports no torch."""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from operator import attrgetter
from pathlib import Path
from types import FunctionType, ModuleType, TracebackType
from typing import Any

_OWN = f"{Path(__file__).parents[2]}{Path('/')}", "<frozen runpy>"
_PROGRAM = "executorch.exir.program._program"
_PT2E = "torchao.quantization.pt2e.quantize_pt2e"
POINTS: Mapping[str, tuple[tuple[str, str], ...]] = {
    "export": (("torch.export", "export"), ("torch.export", "load")),
    "prepare": ((_PT2E, "prepare_pt2e"), (_PT2E, "prepare_qat_pt2e")),
    "convert": ((_PT2E, "convert_pt2e"),),
    "to_edge": ((_PROGRAM, "to_edge"), (_PROGRAM, "to_edge_transform_and_lower")),
    "to_backend": ((_PROGRAM, "EdgeProgramManager.to_backend"),),
    "emit": ((_PROGRAM, "EdgeProgramManager.to_executorch"),),
}
"""The functions of each stage, by their modules."""


def without_own_frames(error: BaseException | None) -> None:
    """Leaves the traceback as it would have been without hetq."""
    seen = set()
    while error and id(error) not in seen:
        seen.add(id(error))
        entries, entry = [], error.__traceback__
        while entry:
            entries += [] if entry.tb_frame.f_code.co_filename.startswith(_OWN) else [entry]
            entry = entry.tb_next
        for kept in reversed(entries):
            entry = TracebackType(entry, kept.tb_frame, kept.tb_lasti, kept.tb_lineno)
        error.__traceback__ = entry
        error = error.__cause__ or error.__context__


def _detour(*args: Any, hetq_call: Any, hetq_tidy: Any, **kwargs: Any) -> Any:
    """Its code runs with another module's globals, so all that it needs is in its defaults."""
    try:
        return hetq_call(*args, **kwargs)
    except BaseException as error:
        hetq_tidy(error)
        raise


@contextmanager
def intercepted(function: Any, handler: Callable[..., Any]) -> Iterator[None]:
    """Calls go to `handler`, with the original as its first argument.

    The function's code is swapped, which also catches the names that were imported earlier.
    """
    while function.__closure__:  # a decorator's wrapper
        held = (cell.cell_contents for cell in function.__closure__)
        function = next(each for each in held if isinstance(each, FunctionType))
    code, defaults, keywords = function.__code__, function.__defaults__, function.__kwdefaults__
    original = FunctionType(code, function.__globals__, function.__name__, defaults)
    original.__kwdefaults__, attributes = keywords, dict(vars(function))
    function.__kwdefaults__ = {
        "hetq_call": partial(handler, original),
        "hetq_tidy": without_own_frames,
    }
    function.__code__, function.__wrapped__ = _detour.__code__, original
    try:
        yield
    finally:
        function.__code__, function.__kwdefaults__, function.__dict__ = code, keywords, attributes


class _AfterImport(MetaPathFinder):
    """Calls `then` with each of the modules, once it has been run."""

    def __init__(self, names: set[str], then: Callable[[ModuleType], None]) -> None:
        self._names, self._then, self._finding = names, then, False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in self._names or self._finding:
            return None
        self._finding = True
        try:
            spec: Any = find_spec(name)
        finally:
            self._finding = False
        if spec:
            run = spec.loader.exec_module

            def run_and_tell(module: ModuleType) -> None:
                del spec.loader.exec_module
                run(module)
                self._then(module)

            spec.loader.exec_module = run_and_tell
        return spec


@contextmanager
def stages_intercepted(handler: Callable[..., Any]) -> Iterator[None]:
    """`handler` takes the stage's key in `POINTS`, the original function and its arguments.

    Nothing is imported, since a script may have to set variables first, or import in some order.
    """
    with ExitStack() as stack:

        def patch(module: ModuleType) -> None:
            for stage, points in POINTS.items():
                for path in (path for name, path in points if name == module.__name__):
                    function = attrgetter(path)(module)
                    stack.enter_context(intercepted(function, partial(handler, stage)))

        names = {name for points in POINTS.values() for name, _ in points}
        for name in names & sys.modules.keys():
            patch(sys.modules[name])
        sys.meta_path.insert(0, finder := _AfterImport(names - sys.modules.keys(), patch))
        try:
            yield
        finally:
            with suppress(ValueError):
                sys.meta_path.remove(finder)
