"""Files of arrays, read one sample at a time where the format allows."""

import math
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy
from safetensors import safe_open
from torch import Tensor

from hetq.errors import InputError
from hetq.inputs.archives import open_archive, reading
from hetq.inputs.data.items import Item, from_columns, from_iterable
from hetq.inputs.signature import Signature
from hetq.inputs.tensor_files import load_tensors

SUFFIXES = (".npz", ".npy", ".pt", ".pth", ".safetensors")


def from_file(
    path: Path, signature: Signature, notes: list[str], prefix: str = ""
) -> Iterator[Item]:
    with reading(path), ExitStack() as stack:
        file = stack.enter_context(path.open("rb"))
        suffix = path.suffix.lower()
        content: Any
        if suffix == ".npy":
            content = {"arr_0": _array(file, path.stat().st_size, "the array")}
        elif suffix == ".npz":
            content = dict(_arrays(open_archive(file, "it"), stack))
        elif suffix == ".safetensors":
            saved = stack.enter_context(safe_open(path, "pt"))
            content = {key: saved.get_tensor(key) for key in saved.keys()}  # noqa: SIM118
        elif suffix in SUFFIXES:
            content = load_tensors(file, "it", mapped=path)
        else:
            raise InputError(
                f"{prefix}hetq reads data from {', '.join(SUFFIXES)} files, and from folders of "
                "those or of images."
            )
        # safetensors sorts its keys, so their order says nothing.
        yield from from_content(content, signature, notes, prefix, suffix != ".safetensors")


def from_content(
    content: Any, signature: Signature, notes: list[str], prefix: str = "", ordered: bool = True
) -> Iterator[Item]:
    """An array, or a dict or tuple of them, has a column for each input. A list has samples."""
    if isinstance(content, list):
        return from_iterable(content, signature, prefix)
    if not isinstance(content, Mapping):
        arrays = content if isinstance(content, tuple) else (content,)
        content = {f"arr_{index}": array for index, array in enumerate(arrays)}
        if len(arrays) == len(signature.free) + 1 != len(signature.slots):
            content["labels"] = content.popitem()[1]
    columns = {
        str(key): value if isinstance(value, Tensor | _Rows) else np.asarray(value)
        for key, value in content.items()
    }
    return from_columns(columns, signature, notes, prefix, ordered)


class _Rows:
    """The rows of an array in a stream."""

    def __init__(self, stream: IO[bytes], shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
        self._stream, self.shape, self._dtype = stream, shape, dtype

    def __iter__(self) -> Iterator[np.ndarray[Any, Any]]:
        size = math.prod(self.shape[1:]) * self._dtype.itemsize
        for _ in range(self.shape[0]):
            yield np.frombuffer(self._stream.read(size), self._dtype).reshape(self.shape[1:])


def _arrays(archive: zipfile.ZipFile, stack: ExitStack) -> Iterator[tuple[str, Any]]:
    for member in archive.infolist():
        if member.filename.endswith(".npy"):
            key, stream = member.filename.removesuffix(".npy"), archive.open(member)
            yield key, _array(stack.enter_context(stream), member.file_size, repr(key))


def _array(stream: IO[bytes], size: int, name: str) -> Any:
    first = npy.read_magic(stream) == (1, 0)
    header = npy.read_array_header_1_0 if first else npy.read_array_header_2_0
    shape, by_column, dtype = header(stream)
    if dtype.hasobject:
        raise InputError(
            f"{name} holds pickled Python objects, which could run code. For samples of "
            "different lengths, torch.save a list of input tuples, or fill a folder with files."
        )
    if math.prod(shape) * dtype.itemsize > size:
        raise EOFError(f"{name} ends early")
    if shape and not by_column:
        return _Rows(stream, shape, dtype)
    stream.seek(0)
    return npy.read_array(stream, allow_pickle=False)
