"""Telling the sources of a model apart."""

import os
import re
from pathlib import Path
from typing import Any

from torch.export import ExportedProgram

from hetq.inputs.demo import load_demo
from hetq.inputs.factories import call_factory
from hetq.inputs.model_files import open_model_file
from hetq.inputs.programs import as_model
from hetq.inputs.values import Model

ModelSource = str | os.PathLike[str] | ExportedProgram | tuple[Any, ...] | Model

_FACTORY = re.compile(r"(?P<place>.+\.py|[\w.]{2,}):(?P<name>\w+)")


def load_model(source: ModelSource) -> Model:
    if isinstance(source, Model):
        return source
    if not isinstance(source, str | os.PathLike):
        return as_model(source, "model")
    text = os.fspath(source)
    if text.startswith("demo:"):
        return load_demo(text.removeprefix("demo:"))
    if factory := _FACTORY.fullmatch(text):
        return as_model(call_factory(*factory.groups()), factory["name"])
    return open_model_file(Path(text))


def runs_code(source: str) -> bool:
    """Whether loading this source runs Python code that the source chooses."""
    return not source.startswith("demo:") and _FACTORY.fullmatch(source) is not None
