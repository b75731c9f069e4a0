"""Opening a model's file, or saying what it is if it is not a `.pt2`."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NoReturn

from hetq.errors import InputError
from hetq.inputs.archives import open_archive, reading, require_path
from hetq.inputs.pt2.archive import SAVE_AGAIN, Pt2

_EXPORT = (
    "Bring the PyTorch module instead: save it with "
    "torch.export.save(torch.export.export(module.eval(), example_inputs), 'model.pt2'), or name "
    "a function that returns (module, example_inputs) as file.py:function."
)
_CHECKPOINT = f"a state dict or a checkpoint, which has weights but no graph. {_EXPORT}"
_LOWERED = (
    "an ExecuTorch program, which is lowered already. Bring the .pt2 that it came from, or look "
    "at it with hetq inspect or in the app."
)
_DATA = "a NumPy file. Give it as the data, and a .pt2 as the model."

_BY_MEMBER = {
    "constants.pkl": f"a TorchScript model. {_EXPORT}",
    "data.pkl": _CHECKPOINT,
    "serialized_exported_program.json": f"in the format of torch 2.7 or older. {SAVE_AGAIN}",
    ".npy": _DATA,
}
_BY_MAGIC = {
    (4, b"ET"): _LOWERED,
    (4, b"TFL3"): f"a LiteRT model. {_EXPORT}",
    (0, b"version https://git-lfs"): "a Git LFS pointer. Fetch the model with `git lfs pull`.",
    (0, b"\x93NUMPY"): _DATA,
    (8, b'{"'): _CHECKPOINT,
    (0, b"\x80"): _CHECKPOINT,
    (0, b"\x08"): f"an ONNX model. {_EXPORT}",
}


@contextmanager
def open_pt2(path: Path) -> Iterator[Pt2]:
    """Whatever goes wrong while it is open is reported as a fault of the file."""
    require_path(path)
    if path.is_dir():
        raise InputError(
            f"{path} is a folder. Name a .pt2 file, or a Hugging Face model's folder as hf:{path}."
        )
    with reading(path), path.open("rb") as file:
        head = file.read(32)
        if not head.startswith(b"PK"):
            found = (v for (at, magic), v in _BY_MAGIC.items() if head.startswith(magic, at))
            _refuse(path, next(found, None) if head else "empty. Save or copy it again.")
        archive = open_archive(file, path.name)
        members = archive.namelist()
        marker = next((m for m in members if m.rpartition("/")[2] == "archive_format"), None)
        if marker is None:
            found = (v for end, v in _BY_MEMBER.items() if any(m.endswith(end) for m in members))
            _refuse(path, next(found, None))
        yield Pt2(path, archive, marker.removesuffix("archive_format"))


def _refuse(path: Path, kind: str | None) -> NoReturn:
    if path.suffix == ".py":
        kind = f"Python source. Name the function that makes the model: {path}:FUNCTION."
        kind += f" Or, if it exports and lowers a model itself, run hetq watch {path}."
    raise InputError(f"{path.name} is {kind or f'not a .pt2 file. {_EXPORT}'}")
