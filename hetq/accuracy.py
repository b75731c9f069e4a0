"""How close a compiled program comes to the float model."""

from dataclasses import dataclass
from typing import Literal

Evidence = Literal["runtime", "reference", "simulated"]
"""Where a figure came from, most trustworthy first."""


@dataclass(frozen=True, slots=True)
class Accuracy:
    """The compiled program against the float model."""

    sqnr_db: float
    """Of the worst output."""
    measured_on: Evidence
    samples: int
    held_out: bool
    """Whether the samples were apart from those that calibrated the model."""
    outputs_db: tuple[float, ...] = ()
    top1_agreement: float | None = None
    top1: float | None = None
    float_top1: float | None = None

    @property
    def top1_drop(self) -> float | None:
        """In percentage points."""
        if self.top1 is None or self.float_top1 is None:
            return None
        return round(100 * (self.float_top1 - self.top1), 9)
