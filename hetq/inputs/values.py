"""A model and its data, as the rest of hetq takes them."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor
from torch.export import ExportedProgram

from hetq.plan import Plan

Sample = tuple[Tensor | int | float | bool | str | None, ...]
"""The inputs of one call: flat, in the order of the program's user inputs."""


@dataclass(frozen=True)
class Data:
    """Samples that are known to fit a model. They may be read from disk one at a time."""

    samples: Sequence[Sample]
    name: str
    """What to call it in the page and in messages, without folders."""
    labels: Sequence[Tensor] | None = None
    """For each sample, the class of each of its rows."""


@dataclass(frozen=True)
class Model:
    name: str
    program: ExportedProgram
    example: Sample | None
    """The inputs that it was exported with, if they were kept."""
    plan: Plan | None = None
    data: Data | None = None
    eval_data: Data | None = None
    """A demo brings its own plan and data."""
