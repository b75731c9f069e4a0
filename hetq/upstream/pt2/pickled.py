"""The plain tensors in a pickled tensor subclass, read without importing or calling anything.

torch's `weights_only` loader would call whatever any imported package has declared safe. Here each
class and function that the pickle names is a stand-in that only notes its arguments.
"""

import io
import pickle
import zipfile
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

_STORAGES = {
    "BoolStorage": torch.bool,
    "ByteStorage": torch.uint8,
    "CharStorage": torch.int8,
    "ShortStorage": torch.int16,
    "IntStorage": torch.int32,
    "LongStorage": torch.int64,
    "HalfStorage": torch.float16,
    "BFloat16Storage": torch.bfloat16,
    "FloatStorage": torch.float32,
    "DoubleStorage": torch.float64,
}
DEEPEST = 3
"""How many subclasses may lie one inside the other."""
_MOST_PARTS = 16


class _Call:
    """Its subclasses are named for what the pickle meant to call."""

    arguments: tuple[Any, ...]

    def __new__(cls, *arguments: Any) -> "_Call":
        call = super().__new__(cls)
        call.arguments = arguments
        return call

    def __setstate__(self, state: Any) -> None:
        """No tensor is kept there."""


class _Inert(pickle._Unpickler):
    """In Python, since the one in C allocates as much as an index in the file tells it to."""

    def find_class(self, module: str, name: str) -> type:
        return type(name, (_Call,), {})

    def persistent_load(self, storage: Any) -> Any:
        return storage


def read_parts(archive: zipfile.ZipFile) -> dict[str, Tensor]:
    """By paths such as `.qdata`. Empty if what `torch.save` wrote is no tensor subclass."""
    root = archive.namelist()[0].partition("/")[0]

    def parts(value: Any, path: str, depth: int) -> Iterator[tuple[str, Tensor]]:
        match type(value).__name__, getattr(value, "arguments", ()):
            case "_rebuild_from_type_v2", (_, _, _, dict(held)) if depth < DEEPEST:
                calls = [item for item in held.items() if isinstance(item[1], _Call)]
                for name, part in calls[:_MOST_PARTS]:
                    yield from parts(part, f"{path}.{name}", depth + 1)
            case "_rebuild_parameter", (part, *_) if 0 < depth < DEEPEST:
                yield from parts(part, path, depth + 1)
            case "_rebuild_tensor_v2", ((_, kind, key, *_), offset, sizes, strides, *_) if depth:
                if key not in records:
                    records[key] = bytearray(archive.read(f"{root}/data/{key}"))
                storage = torch.frombuffer(records[key], dtype=_STORAGES[kind.__name__])
                yield path, storage.as_strided(sizes, strides, offset)

    records: dict[str, bytearray] = {}
    return dict(parts(_Inert(io.BytesIO(archive.read(f"{root}/data.pkl"))).load(), "", 0))
