"""What a quantization scheme does to weights and activations."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Scheme:
    """With only a description, it leaves everything in float, or does not say what it does."""

    description: str
    activations: str | None = None
    """The torch type that holds quantized activations, such as `"int8"`."""
    dynamic: bool = False
    """Whether the activations' scales are chosen at run time, and not by calibration."""
    weight_bits: int | None = None
    granularity: Literal["tensor", "channel", "block"] | None = None
    """Which weights share a scale."""
    block_size: int | None = None
    dynamic_form: str | None = None
    """Names a dynamic scheme with the same weights, for linear layers that must give floats."""
    embedding_bits: int = 8
    """Of an embedding that a CPU target with integer weights would leave in float."""

    @property
    def static_type(self) -> str | None:
        """The type of the activations, if they are quantized statically."""
        return None if self.dynamic else self.activations

    @property
    def is_narrow(self) -> bool:
        """Whether static activations have 8 bits."""
        return self.static_type in ("int8", "uint8")

    @property
    def is_wide(self) -> bool:
        """Whether they have more."""
        return self.static_type is not None and not self.is_narrow


def integer_scheme(activations: str, weight_bits: int = 8, note: str = "") -> Scheme:
    """The usual kind: static activations, and weights with a scale for each channel."""
    bits = 8 if activations in ("int8", "uint8") else 16
    description = f"{bits}-bit activations, {weight_bits}-bit weights per channel{note}"
    return Scheme(description, activations, weight_bits=weight_bits, granularity="channel")
