"""The bases of a backend's options."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, Field


class BackendOptions(BaseModel):
    """The base of a backend's options. The GUI makes its form from the fields."""

    model_config = ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True)


class ObserverOptions(BackendOptions):
    """With these, a target can choose its observer and its rounding, whatever its quantizer."""

    observer: Literal["min-max", "histogram", "percentile"] | None = None
    """How the range of an activation is chosen. Left out, the quantizer's own way."""
    percentile: float = Field(99.99, gt=50, le=100)
    """Where the percentile observer clips each tail."""
    rounding: Literal["nearest", "compensated"] | None = None
    """How weights are rounded. Left out, compensated at 4 bits or fewer, and else nearest."""


class StaticOptions(ObserverOptions):
    """And its grids. `Backend.quantizer` must heed `per_channel`; hetq applies the rest."""

    symmetric: bool = False
    """Whether to centre the grid of every activation on zero."""
    per_channel: bool = True
    """Whether weights have a scale for each output channel, or else one for the tensor."""
