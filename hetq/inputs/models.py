"""Telling the sources of a model apart."""

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch.export import ExportedProgram

from hetq.errors import InputError, nearest
from hetq.inputs import hubs
from hetq.inputs.demo import load_demo
from hetq.inputs.factories import call_factory
from hetq.inputs.model_files import open_model_file
from hetq.inputs.programs import as_model
from hetq.inputs.values import Model

ModelSource = str | os.PathLike[str] | ExportedProgram | tuple[Any, ...] | Model

_SCHEMES: dict[str, Callable[[str], Model]] = {
    "demo": load_demo,
    "hf": hubs.from_transformers,
    "timm": hubs.from_timm,
    "torchvision": hubs.from_torchvision,
}
# One letter before a colon is a Windows drive, not a module or a scheme.
_FACTORY = re.compile(r"(?P<place>.+\.py|\w[\w.]+):(?P<name>\w+)")
_SCHEME = re.compile(r"(?P<scheme>\w{2,}):(?P<name>.*)")


def load_model(source: ModelSource) -> Model:
    """A model from a `.pt2`, a `scheme:name`, a factory, a program or `(module, inputs)`."""
    if isinstance(source, Model):
        return source
    if not isinstance(source, str | os.PathLike):
        module = source[0] if isinstance(source, tuple) and source else None
        return as_model(source, "model" if module is None else type(module).__name__)
    text = os.path.expanduser(source)  # noqa: PTH111 (it may not be a path)
    if runs_code(text):
        place, _, name = text.rpartition(":")
        return as_model(call_factory(place, name), name, f"The result of {text}")
    named = _SCHEME.fullmatch(text)
    if named and named["scheme"] in _SCHEMES:
        return _SCHEMES[named["scheme"]](named["name"])
    if named and not text.endswith(".pt2"):
        schemes = (f"{scheme}:" for scheme in _SCHEMES)
        raise InputError(f"Unknown kind of model {text!r}. {nearest(text, schemes)}")
    return open_model_file(Path(text))


def runs_code(source: str) -> bool:
    """Whether the source is a factory, so that loading it runs Python code of its choosing."""
    factory = _FACTORY.fullmatch(source)
    return factory is not None and source.partition(":")[0] not in _SCHEMES
