"""The user's Python files: running one that they named, and finding those that it uses."""

import ast
import importlib.util
import sys
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path
from types import ModuleType

import xxhash


@cache
def import_file(path: str) -> ModuleType:
    """Its folder stays on the path, as methods import lazily. Being last, it hides no library."""
    name = f"hetq_backend_{xxhash.xxh3_64_hexdigest(path.encode())}"
    spec = importlib.util.spec_from_file_location(name, path)
    if spec is None or spec.loader is None:
        raise ImportError("it is not a Python file")
    if (folder := str(Path(path).parent)) not in sys.path:
        sys.path.append(folder)
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def neighbours(file: Path) -> dict[str, list[Path]]:
    """The modules and packages beside a file that it imports, directly or not, with their files."""
    found: dict[str, list[Path]] = {}
    pending = [file]
    while pending:
        for name in sorted({module.partition(".")[0] for module in imports(pending.pop())}):
            if name not in found and (files := _files_of(file.parent / name)):
                found[name] = files
                pending += files
    return found


def imports(file: Path, lazy: bool = True) -> Iterator[str]:
    """The names that may be modules which a file imports. With `lazy`, in its functions too."""
    try:
        tree = ast.parse(file.read_bytes())
    except (OSError, SyntaxError, ValueError):
        return  # importing it will say so
    nodes: Iterable[ast.AST] = ast.walk(tree) if lazy else tree.body
    for node in nodes:
        match node:
            case ast.Import(names=names):
                yield from (alias.name for alias in names)
            case ast.ImportFrom(module=str(module), names=names, level=0):
                yield from (module, *(f"{module}.{alias.name}" for alias in names))
            case ast.Call(func=called, args=[ast.Constant(value=str(module)), *_]):
                if ast.unparse(called).endswith(("import_module", "__import__")):
                    yield module


def _files_of(place: Path) -> list[Path]:
    """Those of the module or package that importing this name would find here."""
    if not place.name.isidentifier() or place.name == "hetq":
        return []
    if (module := place.with_suffix(".py")).is_file() and not (place / "__init__.py").is_file():
        return [module]
    return sorted(place.rglob("*.py"))
