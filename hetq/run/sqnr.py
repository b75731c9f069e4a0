"""Signal to quantization noise, summed over samples."""

import math
from dataclasses import dataclass
from typing import Any

import torch

from hetq.calibrate.statistics import HUGE

_PIECE = 1 << 15


def without_sentinels(wanted: torch.Tensor, got: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Both with zero wherever they agree on a sentinel, such as a mask's minus infinity."""
    if (wanted.abs() < HUGE).all():
        return wanted, got
    agreed = (wanted.abs() >= HUGE) & (got.abs() >= HUGE) & (wanted.sign() == got.sign())
    return wanted.masked_fill(agreed, 0), got.masked_fill(agreed, 0)


@dataclass(frozen=True)
class Power:
    signal: float = 0.0
    noise: float = 0.0

    @staticmethod
    def between(reference: Any, value: Any) -> "Power":
        wanted, got = torch.as_tensor(reference), torch.as_tensor(value)
        if wanted.shape != got.shape:
            return Power(1.0, math.inf)
        signal = noise = 0.0
        # In pieces that stay in the processor's cache, which is several times faster.
        for pair in zip(wanted.flatten().split(_PIECE), got.flatten().split(_PIECE), strict=True):
            one, other = (piece.double() for piece in pair)
            if not (power := one.dot(one).item()) < HUGE**2:
                one, other = without_sentinels(one, other)
                power = one.dot(one).item()
            error = one - other
            signal, noise = signal + power, noise + error.dot(error).item()
        return Power(signal, noise) if math.isfinite(signal + noise) else Power(1.0, math.inf)

    def __add__(self, other: "Power") -> "Power":
        return Power(self.signal + other.signal, self.noise + other.noise)

    @property
    def db(self) -> float:
        if self.noise == 0:
            return math.inf
        return 10 * math.log10(min(max(self.signal / self.noise, 1e-20), 1e20))


@dataclass(frozen=True)
class Divergence:
    """Of a compiled delegate from its own simulation."""

    db: float
    wrong: bool
    """Or else only imprecise."""
