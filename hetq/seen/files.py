"""Opening a `.pte` or an ETRecord, or saying why not."""

import os
from pathlib import Path

from hetq.errors import InputError
from hetq.inputs.archives import reading, require_path
from hetq.inputs.limits import MAX_UNPACKED_BYTES, check_bytes
from hetq.inputs.pt2.archive import collector_paused
from hetq.seen.values import Seen

_SUFFIXES = ".pte", ".etrecord"


def is_program(source: str) -> bool:
    """By its name, or else by how it begins. ExecuTorch's examples write `etrecord.bin`."""
    path = Path(os.path.expanduser(source))  # noqa: PTH111 (it may not be a path)
    if path.suffix.lower() in _SUFFIXES:
        return True
    return os.path.isfile(path) and _kind(path) in _SUFFIXES  # noqa: PTH113 (never raises)


def inspect(source: str | os.PathLike[str]) -> Seen:
    """Reads a `.pte` or an ETRecord. Nothing in the file is run."""
    from hetq.upstream.formats.flatbuffer import Exhausted

    require_path(path := Path(os.path.expanduser(source)))  # noqa: PTH111
    if not path.is_file():
        raise InputError(f"{path} is not a file.")
    with reading(path), collector_paused():
        check_bytes(size := path.stat().st_size, MAX_UNPACKED_BYTES, path.name)
        with path.open("rb") as file:
            head = file.read(8)
        if head.startswith(b"PK"):
            from hetq.seen.etrecord import read_etrecord

            return read_etrecord(path)
        from hetq.seen.pte import IDENTIFIER, read_pte

        if head[4:] != IDENTIFIER:
            raise InputError(f"{path.name} is {_foreign(head) if size else 'empty'}.")
        try:
            return read_pte(path)
        except Exhausted:
            raise InputError(f"{path.name} describes too much to be read.") from None


def _kind(path: Path) -> str | None:
    from hetq.upstream.formats.etrecord import IDENTIFIER

    try:
        with path.open("rb") as file:
            head = file.read(64)
    except OSError:
        return None
    if head.startswith(b"PK") and IDENTIFIER.encode() in head:
        return ".etrecord"
    return ".pte" if head.startswith(b"ET", 4) else None


def _foreign(head: bytes) -> str:
    kinds = {
        b"ET": "in a version of ExecuTorch's format that hetq cannot read. Export it again",
        b"FT": "the weights of a program, and not the program. Open the .pte that goes with it",
        b"BP": "a bundled program. Open the plain .pte that it was made from",
        b"TF": "a LiteRT model, and not an ExecuTorch program",
        b"io": "a Git LFS pointer, or other text. Fetch the program with `git lfs pull`",
    }
    return kinds.get(head[4:6], "neither an ExecuTorch program nor an ETRecord")
