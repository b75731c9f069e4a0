"""Choosing the integers of a weight matrix, and their scales, on a given kind of grid."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

_SHRINKS = (1.07, 1.0, 0.96, 0.92, 0.88, 0.84, 0.79, 0.73, 0.66, 0.58, 0.5)
_CHUNK = 1 << 17
"""Weights that are searched at once, so that they stay in the processor's cache."""
_BLOCK = 32


@dataclass(frozen=True)
class Grid:
    """For a matrix of outputs by inputs. Each row is cut into equal runs that share a scale."""

    scales: Tensor
    """Outputs by runs."""
    low: Tensor
    high: Tensor
    """For each output, the ends of the integers' range, counted from the zero point."""
    least: float | None
    """The least that a scale may be. None if the scales are not free to change."""
    stored_as: torch.dtype = torch.float32

    def nearest(self, weight: Tensor) -> Tensor:
        codes = (self._runs(weight) / self.scales[..., None]).round_().flatten(1)
        return codes.clamp_(self.low, self.high)

    def values(self, codes: Tensor) -> Tensor:
        return (self._runs(codes) * self.scales[..., None]).flatten(1)

    def fitted(self, weight: Tensor, importance: Tensor) -> "Grid":
        """With the scales that leave the least squared error, weighed by `importance`."""
        if self.least is None:
            return self
        rows, found = max(1, _CHUNK // weight.shape[1]), []
        parts = weight, importance.expand_as(weight), self.scales, self.low, self.high
        for part, weights, given, low, high in zip(*(t.split(rows) for t in parts), strict=True):
            tried = torch.stack([given * shrink for shrink in _SHRINKS]).clamp(min=self.least)
            tried = tried.to(self.stored_as).float()
            grids = (Grid(scales, low, high, None) for scales in tried)
            errors = (g.values(g.nearest(part)).sub_(part).square_().mul_(weights) for g in grids)
            best = torch.stack([self._runs(error).sum(-1) for error in errors]).min(0).indices
            found.append(tried.gather(0, best[None])[0])
        return replace(self, scales=torch.cat(found))

    def _runs(self, matrix: Tensor) -> Tensor:
        return matrix.unflatten(1, (self.scales.shape[1], -1))


def compensated(weight: Tensor, grid: Grid, moments: Tensor) -> tuple[Tensor, Grid]:
    """The integers, and their grid, that best keep the layer's output (Frantar et al., GPTQ).

    `moments` is E[x xᵀ] of the inputs, one for each group of a convolution. With `moments` = L Lᵀ,
    a row's error e costs |Lᵀe|², whose k-th term is (Lₖₖeₖ + Σⱼ₌ₖ₊₁ Lⱼₖeⱼ)². So the inputs are
    rounded from the last to the first, each to cancel what those after it have left.
    """
    groups, width, _ = moments.shape
    power = moments.diagonal(dim1=1, dim2=2)
    grid = grid.fitted(weight, power.repeat_interleave(len(weight) // groups, 0))
    # The loudest inputs are rounded first, while many others can still make up for them.
    order = power.mean(0).argsort(stable=True)
    factor = torch.linalg.cholesky(moments[:, order][:, :, order])
    pull = factor / factor.diagonal(dim1=1, dim2=2)[:, None]

    def by_input(matrix: Tensor, columns: Tensor) -> Tensor:
        return matrix.unflatten(0, (groups, -1)).mT.contiguous()[:, columns]

    run = width // grid.scales.shape[1]
    exact, scales = by_input(weight, order), by_input(grid.scales, order // run)
    low, high = (end.view(groups, 1, -1) for end in (grid.low, grid.high))
    codes, errors = torch.empty_like(exact), torch.empty_like(exact)
    for end in range(width, 0, -_BLOCK):
        start = max(0, end - _BLOCK)
        wanted = exact[:, start:end].baddbmm(pull[:, end:, start:end].mT, errors[:, end:])
        within = pull[:, start:end, start:end, None].unbind(1)
        parts = (t[:, start:end].split(1, 1) for t in (exact, scales, codes, errors))
        for aim, own, value, scale, code, error in reversed(
            list(zip(wanted.split(1, 1), within, *parts, strict=True))
        ):
            torch.div(aim, scale, out=code).round_().clamp_(low, high)
            wanted.addcmul_(own, torch.addcmul(value, code, scale, value=-1, out=error))
    return codes[:, order.argsort()].mT.flatten(0, 1), grid
