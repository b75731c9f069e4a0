"""A model and its data, as the rest of hetq takes them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, PositiveFloat
from torch import Tensor
from torch.export import ExportedProgram

from hetq.errors import InputError
from hetq.ir.language import Language
from hetq.ir.stored import Sample
from hetq.plan import Plan


class Preprocessing(BaseModel):
    """How an image becomes an input: fitted to the model's size, then `(x / 255 - mean) / std`."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, strict=True)

    mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    std: tuple[PositiveFloat, ...] = (0.229, 0.224, 0.225)
    """One value for all channels, or one for each."""
    crop: float | None = Field(default=1.0, ge=0.1, le=1)
    """The share of the shorter side that a centre crop keeps. None stretches the whole image."""


@dataclass(frozen=True)
class Data:
    """Samples that are known to fit a model. They may be read from disk one at a time."""

    samples: Sequence[Sample]
    name: str
    """What to call it in the page and in messages, without folders."""
    labels: Sequence[Tensor] | None = None
    """For each sample, the class of each of its rows."""
    notes: tuple[str, ...] = ()
    """What was assumed or left out on the way, in sentences for the user."""
    preprocessing: Preprocessing | None = None
    """How the samples were made, if from images."""
    sources: tuple[Path, ...] = ()
    """The file or folder that it was read from."""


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
    notes: tuple[str, ...] = ()
    """What was assumed or left out on the way, in sentences for the user."""
    preprocessing: Preprocessing | None = None
    """What its publisher says about its images."""
    sources: tuple[Path, ...] = ()
    """The files or the folder that it was read from."""
    more_examples: tuple[Sample, ...] = ()
    """A call of each further method, or more of a language model's text."""
    methods: Mapping[str, "Model"] = field(default_factory=dict)
    """If it has any, `program` is that of the first."""
    constants: Mapping[str, Any] = field(default_factory=dict)
    """What each constant method returns."""
    language: Language | None = None
    tokenizer: Any = None

    @property
    def examples(self) -> list[Sample]:
        return [] if self.example is None else [self.example, *self.more_examples]

    def require_plain(self, what: str) -> None:
        """Refuses what works only for one `forward` with nothing behind it."""
        if self.methods or self.language:
            kind = "a language model" if self.language else "a model with methods"
            raise InputError(f"{what} is not available for {kind}.")
