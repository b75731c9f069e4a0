"""What a source of data yields, before it is fitted to a model."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from hetq.errors import InputError, nearest
from hetq.inputs.signature import Signature

LABEL_NAMES = ("labels", "label", "y")


@dataclass(frozen=True)
class Item:
    place: str
    """Where it is in the source, for messages."""
    call: Any
    """The inputs of a call, in order or by name."""
    label: Any = None


def from_iterable(calls: Iterable[Any], signature: Signature, prefix: str = "") -> Iterator[Item]:
    """Each element is the inputs of a call, perhaps with labels last, as a DataLoader has them."""
    for index, call in enumerate(calls):
        label = None
        if isinstance(call, Mapping):
            label = call.get(_label_key(call, signature))
        elif isinstance(call, tuple | list) and _ends_in_labels(call, signature):
            *call, label = call
            if len(call) == 1 and isinstance(call[0], Mapping):
                (call,) = call
        yield Item(f"{prefix}sample {index}", call, label)


def from_columns(
    columns: Mapping[str, Any],
    signature: Signature,
    notes: list[str],
    prefix: str = "",
    ordered: bool = True,
) -> Iterator[Item]:
    """One array for each input, by name or in order, whose first axis counts samples."""
    label_key = _label_key(columns, signature)
    keys = [key for key in columns if key != label_key]
    if label_key and len(keys) < len(signature.free) and not label_key.startswith("label"):
        keys, label_key = list(columns), None
    matched = _match(keys, signature, ordered, notes)
    if len(matched) < len(keys):
        left = ", ".join(key for key in keys if key not in matched.values())
        notes.append(f"The model has no input for these arrays, so they are not used: {left}.")
    used = [*matched.values(), *([label_key] if label_key else [])]
    counts = {key: columns[key].shape[0] for key in used if columns[key].shape}
    if len(set(counts.values())) > 1:
        lengths = ", ".join(f"{key} has {count}" for key, count in counts.items())
        raise InputError(f"{prefix}the first axis of each array must count samples, but {lengths}.")
    rows = {key: iter(columns[key]) for key in counts}
    for index in range(max(counts.values(), default=1)):
        row = {key: next(rows[key]) if key in rows else columns[key] for key in used}
        call = {path: row[key] for path, key in matched.items()}
        yield Item(f"{prefix}sample {index}", call, row[label_key] if label_key else None)


def _match(
    keys: list[str], signature: Signature, ordered: bool, notes: list[str]
) -> dict[str, str]:
    """The key of each input's array."""
    named = {s.path: key for s in signature.slots if (key := signature.find(s, keys))}
    missing = [slot.path for slot in signature.free if slot.path not in named]
    if not missing:
        return named
    slots = signature.slots if len(keys) == len(signature.slots) else signature.free
    in_order = dict(zip((slot.path for slot in slots), keys, strict=False))
    if (
        len(keys) != len(slots)
        or named.items() - in_order.items()
        or not (ordered or len(keys) == 1)
    ):
        raise InputError(
            f"it has no array for the input {missing[0]!r}. {nearest(missing[0], keys)} "
            f"Name the arrays after the model's inputs: {signature.describe()}."
        )
    if len(keys) > 1 and not all(key.startswith("arr_") for key in keys):
        pairs = ", ".join(f"{key} as {path}" for path, key in in_order.items())
        notes.append(f"The arrays are taken in order: {pairs}.")
    return in_order


def _label_key(entries: Mapping[str, Any], signature: Signature) -> str | None:
    inputs = {signature.find(slot, entries) for slot in signature.slots}
    return next((key for key in LABEL_NAMES if key in entries and key not in inputs), None)


def _ends_in_labels(call: tuple[Any, ...] | list[Any], signature: Signature) -> bool:
    if len(call) < 2 or not isinstance(call[-1], Tensor | np.ndarray | np.integer | int):
        return False
    if np.ndim(call[-1]) > 1:
        return False
    try:
        signature.flatten(call)
    except InputError:
        return True
    return False
