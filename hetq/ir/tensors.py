"""The contents that a program's `Weight` and `Compiled` arguments refer to."""

from collections.abc import Mapping
from typing import Any

import torch
import xxhash

from hetq.ir.program import Spec, Weight
from hetq.jobs.blobs import raw


class Contents:
    """Contents by key: those that were given, and those added since under a hash."""

    def __init__(self, given: Mapping[str, Any] = {}, spare: Mapping[str, Any] = {}) -> None:
        """`spare` holds copies of given tensors that cost nothing until they are written to."""
        self._given = dict(given)
        self._spare = dict(spare)
        self.added: dict[str, Any] = {}
        self._keys = {
            _address(item): key for key, item in self._given.items() if torch.is_tensor(item)
        }
        self._lent: dict[tuple[Any, ...], tuple[str, torch.Tensor]] = {}

    def lend(self, key: str) -> torch.Tensor:
        """A copy for a quantizer, whose passes may scale a weight in place."""
        copy = self._spare.pop(key) if key in self._spare else self[key].detach().clone()
        self._lent[_address(copy)] = key, copy
        return copy

    def __getitem__(self, key: str) -> Any:
        return self.added[key] if key in self.added else self._given[key]

    def add(self, tensor: torch.Tensor, name: str, parameter: bool = False) -> Weight:
        key = self._keys.get(_address(tensor))
        lent, _ = self._lent.get(_address(tensor), (None, None))
        if lent and torch.equal(tensor, self[lent]):
            key = lent
        if key is None:
            key = f"{tensor.dtype}{list(tensor.shape)}{xxhash.xxh3_128_hexdigest(raw(tensor))}"
            kept = self.added.setdefault(key, tensor.detach().contiguous())
            self._keys[_address(kept)] = key
        return Weight(key, name, Spec(tensor.dtype, tuple(tensor.shape)), parameter)


def _address(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()
