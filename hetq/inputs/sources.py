"""What the name of a model stands for. It imports no torch."""

import os
import re
import sys
from pathlib import Path
from typing import Any, Literal, NamedTuple, get_args

from hetq.errors import InputError, nearest
from hetq.resources import resource

Prefix = Literal["demo", "hf", "llm", "timm", "torchvision"]
EXAMPLE = "example"
"""As data: the model's own example inputs, by the user's choice."""

_CONTEXT = ",context="
_SCHEMES: tuple[Prefix, ...] = get_args(Prefix)
# One letter before a colon is a Windows drive, not a module or a scheme.
_FACTORY = re.compile(r"(?P<place>.+\.py|\w[\w.]+):(?P<name>\w+)")
_SCHEME = re.compile(r"(?P<scheme>\w{2,}):(?P<name>.*)")


class Source(NamedTuple):
    kind: Prefix | Literal["file", "factory"]
    name: str


def parse_source(source: str | os.PathLike[str]) -> Source:
    text = os.path.expanduser(source)  # noqa: PTH111 (it may not be a path)
    if runs_code(text):
        return Source("factory", text)
    if named := _SCHEME.fullmatch(text):
        for scheme in _SCHEMES:
            if scheme == named["scheme"]:
                return Source(scheme, named["name"])
        if not text.endswith(".pt2"):
            schemes = (f"{scheme}:" for scheme in _SCHEMES)
            raise InputError(f"Unknown kind of model {text!r}. {nearest(text, schemes)}")
    return Source("file", text)


def with_context(source: Any, context: int | None) -> Any:
    """A language model's name holds its context, so that a saved project does too."""
    if context is None:
        return source
    if not (isinstance(source, str) and source.startswith("llm:")):
        raise InputError("Only an llm: model has a context.")
    return f"{source.partition(_CONTEXT)[0]}{_CONTEXT}{context}"


def runs_code(source: str) -> bool:
    """Whether the source is a factory, so that loading it runs Python code of its choosing."""
    factory = _FACTORY.fullmatch(source)
    return factory is not None and source.partition(":")[0] not in _SCHEMES


def files_of(source: str | os.PathLike[str]) -> tuple[Path, ...]:
    """What the name of a model or a function refers to on disk, as far as is known yet.

    A factory in a module is found only once that has been imported.
    """
    kind, name = parse_source(source)
    if kind == "factory":
        place = name.rpartition(":")[0]
        name = getattr(sys.modules.get(place), "__file__", None) or place
    elif kind == "llm":
        name = name.partition(_CONTEXT)[0]
    elif kind == "demo":
        return (demo_folder(name),)
    return (Path(name).resolve(),) if os.path.exists(name) else ()  # noqa: PTH110 (never raises)


def demo_names() -> list[str]:
    """The names that may follow `demo:`."""
    return sorted(path.parent.name for path in resource("assets/demo").glob("*/model.pt2"))


def demo_folder(name: str) -> Path:
    if name not in demo_names():
        raise InputError(f"There is no demo named {name!r}. {nearest(name, demo_names())}")
    return resource("assets/demo") / name
