"""The user's libraries of custom operators, loaded here and in every worker that needs them."""

import os
import re
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType

import xxhash

from hetq.errors import HetqError, InputError
from hetq.jobs.modules import neighbours

_NATIVE = (".so", ".dylib", ".dll", ".pyd")


@dataclass(frozen=True)
class Library:
    """A process loads it by unpickling it, so a job that holds one can call its operators."""

    name: str
    """A module's, or the path of a native library."""
    folder: str | None
    """Where the module is imported from."""
    digests: tuple[tuple[Path, str], ...]
    """Of its files, as they were when it was named."""

    @property
    def statement(self) -> str:
        """Loads it in a script that has imported `sys` and `torch`."""
        if self.folder is None:
            return f"torch.ops.load_library({self.name!r})"
        return f"sys.path.append({self.folder!r})\n__import__({self.name!r})"

    def __reduce__(self) -> tuple[object, ...]:
        return _loaded, (self.name, self.folder, self.digests)


_libraries: dict[str, Library] = {}


def load_operators(library: str | os.PathLike[str]) -> None:
    """Loads a module, a Python file or a native library that defines custom operators.

    From then on hetq's workers get it too, and a `.pt2` may call its operators. It is code, and
    runs as you.
    """
    source = os.path.expanduser(library)  # noqa: PTH111 (it may not be a path)
    try:
        name, folder, files = _found(source)
    except HetqError:
        raise
    except (Exception, SystemExit) as error:
        cause = f"{type(error).__name__}: {error}"
        raise InputError(f"Cannot load operators from {source}: {cause}") from error
    _check(_libraries.setdefault(name, Library(name, folder, _digests(files))))


def named() -> tuple[Library, ...]:
    """In the order of their naming, since one may add to another."""
    return tuple(_libraries.values())


def files() -> list[Path]:
    return [file for library in named() for file, _ in library.digests]


def defines(namespace: str, operator: str) -> bool:
    """Whether a named library spells out both names.

    What its import registers is no guide: that takes in the operators of all that it imports.
    """
    words = [re.compile(rb"\b%s\b" % re.escape(word.encode())) for word in (namespace, operator)]
    texts = (file.read_bytes() for file in files())
    return any(all(word.search(text) for word in words) for text in texts)


def _found(source: str) -> tuple[str, str | None, Iterable[Path]]:
    """Loads it. Gives its name and folder, as a `Library` has them, and its files."""
    import torch

    if not source.endswith((".py", *_NATIVE)):
        module = _import(source, None if find_spec(source.partition(".")[0]) else Path.cwd())
        if not module.__file__:
            raise ImportError("it is a folder of modules. Name one of them")
        file, name = Path(module.__file__).resolve(), source
    else:
        file = Path(source).resolve(strict=True)
        if file.suffix != ".py":
            _load(str(file), None)
            return str(file), None, [file]
        # A factory's file has run already, under a name of its own.
        modules = (each for each in list(sys.modules.values()) if _is_from(each, file))
        module = next(modules, None) or _import(file.stem, file.parent)
        if not _is_from(module, file):
            raise ImportError(f"another module is named {file.stem} too. Rename the file")
        name = module.__name__ if module.__package__ else file.stem
    if module.__name__ == "__main__":
        raise ImportError("each worker would run your script. Define them in a file of their own")
    own = {file, *(each for found in neighbours(file).values() for each in found)}
    own |= {p for p in map(Path, torch.ops.loaded_libraries) if p.is_relative_to(file.parent)}
    if module.__package__:
        own |= {each for each in file.parent.rglob("*") if each.suffix in (".py", *_NATIVE)}
    return name, str(file.parents[name.count(".") + (file.stem == "__init__")]), own


def _is_from(module: object, file: Path) -> bool:
    own = getattr(module, "__dict__", {}).get("__file__")
    return isinstance(own, str) and own.endswith(file.name) and Path(own).resolve() == file


def _import(name: str, folder: Path | str | None) -> ModuleType:
    """The folder stays on the path, as kernels import lazily. Being last, it hides no library."""
    if folder and str(folder) not in sys.path:
        sys.path.append(str(folder))
    return import_module(name)


def _load(name: str, folder: str | None) -> None:
    if folder:
        _import(name, folder)
    else:
        import_module("torch").ops.load_library(name)


def _loaded(name: str, folder: str | None, digests: tuple[tuple[Path, str], ...]) -> Library:
    library = Library(name, folder, digests)
    if _libraries.get(name) != library:
        _check(library)
        _check(_libraries.get(name, library))
        _load(name, folder)
        _libraries[name] = library
    return library


def _digests(paths: Iterable[Path]) -> tuple[tuple[Path, str], ...]:
    return tuple(
        (p, xxhash.xxh3_128_hexdigest(p.read_bytes())) for p in sorted(paths) if p.exists()
    )


def _check(library: Library) -> None:
    """Otherwise the results of one version would be cached as those of another."""
    if _digests(file for file, _ in library.digests) != library.digests:
        raise InputError(
            f"The files of {library.name} have changed since its operators were loaded, and a "
            "process cannot replace an operator. Start hetq again."
        )
