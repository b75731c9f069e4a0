"""The bases of a backend's options."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, Field


class BackendOptions(BaseModel):
    """The base of a backend's options. The GUI makes its form from the fields."""

    model_config = ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True)


class ObserverOptions(BackendOptions):
    """With these, a target can choose its ranges and its rounding, whatever its quantizer."""

    observer: Literal["min-max", "histogram", "percentile"] | None = None
    """How the range of an activation is chosen. Left out, the quantizer's own way."""
    percentile: float = Field(99.99, gt=50, le=100)
    """Where the percentile observer clips each tail."""
    rounding: Literal["nearest", "compensated"] | None = None
    """How weights are rounded. Left out, compensated at 4 bits or fewer, and else nearest."""
    equalize: bool | None = None
    """Whether loud channels are turned down at 8 bits. Left out, on a target that takes floats."""
    guards: bool = True
    """Whether the ops that quantizing would wreck get more bits, or stay in float."""


class StaticOptions(ObserverOptions):
    """And its grids. `Backend.quantizer` must heed `per_channel`; hetq applies the rest."""

    symmetric: bool = False
    """Whether to centre the grid of every activation on zero."""
    per_channel: bool = True
    """Whether weights have a scale for each output channel, or else one for the tensor."""


class WideningOptions(StaticOptions):
    """For a backend that mixes 8 and 16 bits in one delegate. It must define `Backend.widen`."""

    widen: bool = True
    """Whether an op that 8 bits would wreck gets 16 on this target, or else leaves it."""
