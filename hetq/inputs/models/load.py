"""Loading a model from any of its sources."""

import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch.export import ExportedProgram

from hetq.inputs.functions import function_in, reported
from hetq.inputs.models import hubs
from hetq.inputs.models.demo import load_demo
from hetq.inputs.models.llm import from_language_model
from hetq.inputs.models.programs import as_model
from hetq.inputs.models.saved import open_model_file
from hetq.inputs.sources import files_of, parse_source
from hetq.inputs.values import Model

ModelSource = str | os.PathLike[str] | ExportedProgram | tuple[Any, ...] | Mapping[str, Any] | Model


def _from_factory(source: str) -> Model:
    place, _, name = source.rpartition(":")
    with function_in(place, name) as factory, reported(source):
        made = factory()
    return as_model(made, name, f"The result of {source}")


_LOADERS: dict[str, Callable[[str], Model]] = {
    "file": lambda name: open_model_file(Path(name)),
    "factory": _from_factory,
    "demo": load_demo,
    "hf": hubs.from_transformers,
    "llm": from_language_model,
    "timm": hubs.from_timm,
    "torchvision": hubs.from_torchvision,
}


def load_model(source: ModelSource) -> Model:
    """A model from a `.pt2`, a `scheme:name`, a factory, a program or `(module, inputs)`."""
    if isinstance(source, Model):
        return source
    if not isinstance(source, str | os.PathLike):
        module = source[0] if isinstance(source, tuple) and source else None
        return as_model(source, "model" if module is None else type(module).__name__)
    kind, name = parse_source(source)
    return replace(_LOADERS[kind](name), sources=files_of(source))
