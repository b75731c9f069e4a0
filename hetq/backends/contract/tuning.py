"""The observer and the symmetry that a target asks for, applied to any quantizer's specs."""

from dataclasses import replace
from typing import Any

import torch
from torchao.quantization.pt2e import HistogramObserver, MinMaxObserver
from torchao.quantization.pt2e.quantizer import QuantizationSpec


class PercentileObserver(HistogramObserver):
    """Clips each tail of the histogram at `percentile`."""

    def __init__(self, percentile: float = 99.99, **grid: Any) -> None:
        super().__init__(**grid)
        self._share = percentile / 100
        self._grid = grid

    def calculate_qparams(self) -> tuple[torch.Tensor, torch.Tensor]:
        plain = MinMaxObserver(**self._grid)
        if self.min_val <= self.max_val:
            below = self.histogram.double().cumsum(0)
            cuts = below[-1] * torch.tensor([1 - self._share, self._share], dtype=below.dtype)
            edges = torch.searchsorted(below, cuts) + torch.tensor([0, 1])
            plain(self.min_val + (self.max_val - self.min_val) * edges / self.bins)
        return plain.calculate_qparams()


def tuned(
    spec: QuantizationSpec, observer: str | None, percentile: float, symmetric: bool
) -> QuantizationSpec:
    """Only an activation's static, per-tensor grid has a choice of either."""
    if spec.is_dynamic or spec.qscheme not in (torch.per_tensor_affine, torch.per_tensor_symmetric):
        return spec
    if symmetric:
        spec = replace(spec, qscheme=torch.per_tensor_symmetric)
    if observer:
        # The least scale is the backend's choice: its fixed-point multipliers depend on it.
        eps = float(spec.observer_or_fake_quant_ctr().eps)
        chosen = {
            "min-max": MinMaxObserver.with_args(eps=eps),
            "histogram": HistogramObserver.with_args(eps=eps),
            "percentile": PercentileObserver.with_args(eps=eps, percentile=percentile),
        }[observer]
        spec = replace(spec, observer_or_fake_quant_ctr=chosen)
    return spec
