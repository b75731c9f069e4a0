"""Signal to quantization noise, summed over samples."""

import math
from dataclasses import dataclass
from typing import Any

import torch

from hetq.lowering.calibration import HUGE

_EXACT_DB = 200.0
"""Stands for no error at all, as JSON has no infinity."""


@dataclass(frozen=True)
class Power:
    signal: float = 0.0
    noise: float = 0.0

    @staticmethod
    def between(reference: Any, value: Any) -> "Power":
        """Where the reference is a sentinel, any value that is one as well counts as right."""
        wanted, got = torch.as_tensor(reference).double(), torch.as_tensor(value).double()
        if wanted.shape != got.shape:
            return Power(1.0, math.inf)
        if not (wanted.abs() < HUGE).all():
            odd = ~(wanted.abs() < HUGE)
            if (got[odd].abs() < HUGE).any():
                return Power(1.0, math.inf)
            wanted, got = wanted[~odd], got[~odd]
        noise = (wanted - got).square().sum().item()
        return Power(wanted.square().sum().item(), math.inf if math.isnan(noise) else noise)

    def __add__(self, other: "Power") -> "Power":
        return Power(self.signal + other.signal, self.noise + other.noise)

    @property
    def db(self) -> float:
        if self.noise == 0:
            return _EXACT_DB
        return 10 * math.log10(min(max(self.signal / self.noise, 1e-20), 1e20))


@dataclass(frozen=True)
class Divergence:
    """Of a compiled delegate from its own simulation."""

    db: float
    wrong: bool
    """Or else only imprecise."""
