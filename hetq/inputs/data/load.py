"""From any source of data to samples that fit a model."""

import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import DataLoader

from hetq.errors import InputError
from hetq.files import visible_files
from hetq.inputs.archives import require_path
from hetq.inputs.data import arrays, images, text, traces
from hetq.inputs.data.batches import Batcher
from hetq.inputs.data.items import Item, from_iterable
from hetq.inputs.functions import reported
from hetq.inputs.limits import MAX_SAMPLES, MAX_UNPACKED_BYTES, check_bytes
from hetq.inputs.signature import Signature
from hetq.inputs.sources import EXAMPLE
from hetq.inputs.values import Data, Model, Preprocessing
from hetq.ir.stored import Sample
from hetq.jobs.blobs import Blob

DataSource = str | os.PathLike[str] | Iterable[Any] | Data


def load_data(source: DataSource, model: Model) -> Data:
    """Reads the source once, checks every sample, and keeps a copy of its own on disk."""
    name, read = "the data", tuple[Path, ...]()
    if isinstance(source, Data):
        name, read = source.name, source.sources
    elif isinstance(source, str) and source == EXAMPLE:
        if model.example is None:
            raise InputError(f"{model.name} was saved without example inputs, so it needs data.")
        return Data(model.examples, "the example inputs")
    elif isinstance(source, str | os.PathLike):
        source = Path(os.path.expanduser(source))  # noqa: PTH111 (`Path`'s raises on `~name`)
        require_path(source)
        name = source.resolve().name if source.is_dir() else source.name
        read = (source.resolve(),)
    signature = Signature(model.program)
    notes: list[str] = []
    try:
        with reported("reading it"):
            if model.methods:
                calls = source.samples if isinstance(source, Data) else source
                return Data(Blob.write(traces.trace(calls, model.methods)), name, sources=read)
            items, preprocessing = _items(source, model, signature, notes)
            batcher = Batcher(signature, may_split=isinstance(source, DataLoader))
            samples, labels = _collect(items, batcher, notes)
    except InputError as error:
        raise InputError(f"Cannot use {name}: {error}") from error.__cause__
    return Data(samples, name, labels, tuple(dict.fromkeys(notes)), preprocessing, read)


def _items(
    source: Any, model: Model, signature: Signature, notes: list[str]
) -> tuple[Iterable[Item], Preprocessing | None]:
    if isinstance(source, Data):
        notes += source.notes
        labels = source.labels
        return (
            Item(f"sample {index}", sample, labels[index] if labels else None)
            for index, sample in enumerate(source.samples)
        ), source.preprocessing
    if isinstance(source, Path) and source.is_dir():
        return _folder(source, model, signature, notes)
    if isinstance(source, Path) and source.suffix.lower() in text.SUFFIXES:
        return text.from_files([source], model, signature, notes), None
    if (
        isinstance(source, list | tuple)
        and source
        and model.tokenizer
        and isinstance(source[0], str)
    ):
        records = ((f"text {number}", each, None) for number, each in enumerate(source))
        return text.from_records(records, model, signature, notes), None
    if isinstance(source, Path):
        return arrays.from_file(source, signature, notes), None
    if isinstance(source, Tensor | np.ndarray | Mapping):
        return arrays.from_content(source, signature, notes), None
    if not isinstance(source, Iterable) and not hasattr(source, "__getitem__"):
        raise InputError(f"it is a {type(source).__name__}, not a path or an iterable of inputs.")
    return from_iterable(source, signature), None


def _folder(
    folder: Path, model: Model, signature: Signature, notes: list[str]
) -> tuple[Iterable[Item], Preprocessing | None]:
    files = list(visible_files(folder))
    pictures = [file for file in files if file.suffix.lower() in images.SUFFIXES]
    used = pictures or [file for file in files if file.suffix.lower() in arrays.SUFFIXES]
    texts = [file for file in files if model.tokenizer and file.suffix.lower() in text.SUFFIXES]
    if texts and not used:
        return text.from_files(texts, model, signature, notes), None
    if not used:
        suffixes = ", ".join((*images.SUFFIXES, *arrays.SUFFIXES))
        raise InputError(f"the folder has no images or arrays ({suffixes}).")
    if stray := sorted(set(files) - {*used, folder / images.SETTINGS}):
        notes.append(f"Files of other kinds are left out: {len(stray)}, such as {stray[0].name}.")
    if pictures:
        found = images.ImageFolder(folder, pictures, model, signature)
        return found.items(notes), found.preprocessing
    return (
        item for file in used for item in arrays.from_file(file, signature, notes, f"{file.name}, ")
    ), None


def _collect(
    items: Iterable[Item], batcher: Batcher, notes: list[str]
) -> tuple[Blob, list[Tensor] | None]:
    labels, labelled = [], False

    def batches() -> Iterator[Sample]:
        nonlocal labelled
        count = size = 0
        for item in items:
            labelled |= item.label is not None
            try:
                ready = list(batcher.add(item))
            except InputError as error:
                raise InputError(f"{item.place}: {error}") from None
            for sample, label in ready:
                count, size = count + 1, size + sum(getattr(x, "nbytes", 0) for x in sample)
                labels.extend([] if label is None else [label])
                yield sample
            check_bytes(size, MAX_UNPACKED_BYTES, "it")
            if count > MAX_SAMPLES:
                raise InputError(
                    f"it has over {MAX_SAMPLES:,} samples. A few hundred will calibrate."
                )

    samples = Blob.write(batches())
    left = len(batcher.waiting)
    if not samples:
        short = f"its {left} rows do not fill the model's batch of {batcher.size}. Add more."
        raise InputError(short if left else "it has no samples.")
    if left:
        notes.append(
            f"The last {left} rows do not fill a batch of {batcher.size}, so are left out."
        )
    if len(labels) == len(samples):
        return samples, labels
    if labelled:
        notes.append("The labels are not used: each row needs one, the number of its class.")
    return samples, None
