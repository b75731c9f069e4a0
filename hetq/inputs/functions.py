"""Calling a function of the user's that makes a model: `file.py:name` or `package.module:name`."""

import importlib
import importlib.util
import inspect
import os
import sys
import sysconfig
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from hetq.errors import HetqError, InputError, nearest
from hetq.inputs.archives import require_path


@contextmanager
def function_in(place: str, name: str) -> Iterator[Callable[..., Any]]:
    """The user's function. Within the context, it can import the files beside it."""
    is_file = place.endswith(".py")
    if is_file:
        require_path(Path(place))
    with _importable(Path(place).resolve().parent if is_file else Path.cwd()):
        with reported(f"Importing {place}"):
            module = _run_file(Path(place)) if is_file else importlib.import_module(place)
        factory = getattr(module, name, None)
        if not callable(factory):
            functions = [
                key
                for key, value in inspect.getmembers(module, inspect.isfunction)
                if value.__module__ == module.__name__ and not key.startswith("_")
            ]
            raise InputError(f"{place} has no function {name!r}. {nearest(name, functions)}")
        yield factory


def describe(error: BaseException) -> str:
    """An exception's type and message, and the last line of the user's own code that led to it."""
    installed = (sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
    libraries = (*installed, f"{Path(__file__).parents[1]}{os.sep}", "<")
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if not frame.filename.startswith(libraries)]
    where = f" at {Path(own[-1].filename).name}, line {own[-1].lineno}" if own else ""
    # torch follows the cause with paragraphs of advice on debugging torch itself.
    cause = str(error).strip().split("\n\n")[0]
    return f"{type(error).__name__}{where}: {cause}"


def _run_file(path: Path) -> ModuleType:
    # Under its own name, a file such as `random.py` would replace that module for everyone.
    spec = importlib.util.spec_from_file_location(f"_hetq_factory_{path.stem}", path.resolve())
    assert spec is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    # From source, because cached bytecode misses an edit within the same second.
    exec(compile(path.read_bytes(), str(path.resolve()), "exec", dont_inherit=True), vars(module))
    return module


@contextmanager
def _importable(folder: Path) -> Iterator[None]:
    """Lets the factory import the files beside it, as it could if Python ran it."""
    sys.path.insert(0, str(folder))
    try:
        yield
    finally:
        sys.path.remove(str(folder))


@contextmanager
def reported(action: str) -> Iterator[None]:
    """Turns a failure in code that is not hetq's into a message."""
    try:
        yield
    except HetqError:
        raise
    except (Exception, SystemExit) as error:
        raise InputError(f"{action} raised {describe(error)}") from error
