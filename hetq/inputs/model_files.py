"""Opening a model's file."""

from pathlib import Path

import torch

from hetq.inputs.programs import as_model
from hetq.inputs.values import Model


def open_model_file(path: Path) -> Model:
    return as_model(torch.export.load(path), path.stem)
