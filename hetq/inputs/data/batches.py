"""Fitting items to a model's batch axis."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from hetq.errors import InputError
from hetq.inputs.data.items import Item
from hetq.inputs.signature import Signature, as_tensor
from hetq.ir.stored import Sample

Labelled = tuple[Sample, Tensor | None]


class Batcher:
    """An item that fits is a sample. Any other is taken as rows, which are stacked into batches.

    The batch axis is the first axis of the first input, and of the others that share its size.
    """

    def __init__(self, signature: Signature, may_split: bool) -> None:
        self._signature = signature
        axes = {i: s.shape[0] for i, s in enumerate(signature.slots) if s.dtype and s.shape}
        first = next(iter(axes.values()), None)
        self._batched = [index for index, size in axes.items() if size == first]
        self.size = 1 if first is None else signature.smallest(first)
        # Against any batch but one, another size is more likely a mistake than a batch.
        self._may_split = may_split or first == 1
        self.waiting: list[Labelled] = []
        """Rows that do not fill a batch yet."""

    def add(self, item: Item) -> Iterator[Labelled]:
        signature = self._signature
        values = signature.convert(signature.flatten(item.call))
        problem = signature.misfit(values)
        if problem is None:
            yield tuple(values), self._labels(item.label, values)
            return
        rows = self._with_batch_axis(values)
        counts = {len(rows[index]) for index in self._batched if rows[index].ndim}
        if len(counts) != 1 or 0 in counts or not all(rows[i].ndim for i in self._batched):
            raise InputError(problem)
        (count,) = counts
        if count > 1 and not (self._may_split and rows[self._batched[0]].ndim > 1):
            raise InputError(problem)
        labels = self._labels(item.label, rows)
        for at in range(count):
            row = tuple(
                value[at : at + 1].clone() if index in self._batched else value
                for index, value in enumerate(rows)
            )
            if signature.misfit(self._stack([row], repeat=self.size)):
                raise InputError(problem)
            self.waiting.append((row, None if labels is None else labels[at : at + 1]))
            if len(self.waiting) == self.size:
                yield self._flush()

    def _with_batch_axis(self, values: list[Any]) -> list[Any]:
        return [
            value[None]
            if isinstance(value, Tensor) and value.ndim == len(slot.shape) - 1
            else value
            for value, slot in zip(values, self._signature.slots, strict=True)
        ]

    def _stack(self, rows: list[Sample], repeat: int = 1) -> Sample:
        columns: list[Any] = list(zip(*rows, strict=True))
        for index, column in enumerate(columns):
            if index not in self._batched:
                columns[index] = column[0]
            elif len({value.shape for value in column}) > 1:
                raise InputError(
                    f"the rows of a batch of {self.size} differ in the shape of "
                    f"{self._signature.slots[index].path!r}. Pad them to one length."
                )
            else:
                stacked = torch.cat(column)
                columns[index] = stacked.expand(repeat * len(stacked), *stacked.shape[1:])
        return tuple(columns)

    def _flush(self) -> Labelled:
        rows, self.waiting = self.waiting, []
        labels = [label for _, label in rows if label is not None]
        classes = torch.cat(labels) if len(labels) == len(rows) else None
        return self._stack([row for row, _ in rows]), classes

    def _labels(self, label: Any, values: list[Any]) -> Tensor | None:
        """One class for each row, or None if the label is anything else."""
        if label is None:
            return None
        try:
            given = as_tensor(label).flatten()
        except InputError:
            return None
        rows = len(values[self._batched[0]]) if self._batched else 1
        classes = given.to(torch.int64, copy=True)
        whole = torch.equal(classes.to(given.dtype), given)
        return classes if whole and len(classes) == rows else None
