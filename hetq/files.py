"""Listing files, and writing them so that a reader sees the old contents or the new."""

import os
import re
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from hetq.errors import HetqError, InputError


def visible_files(folder: Path, seen: set[Path] | None = None) -> Iterator[Path]:
    """Those that are not hidden, with `2` before `10`. Links are followed, but not in circles."""
    (seen := seen or set()).add(folder.resolve())
    for entry in sorted(folder.iterdir(), key=_by_number):
        if entry.name.startswith(".") or entry.name == "__MACOSX":
            continue
        if entry.is_file():
            yield entry
        elif entry.is_dir() and entry.resolve() not in seen:
            yield from visible_files(entry, seen)


def _by_number(path: Path) -> str:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), path.name)


def write_atomically(path: Path, *parts: bytes, sync: bool = True) -> None:
    path = path.resolve()
    # Cut short, or the draft of a name that just fits the file system would not.
    draft = path.with_name(f"{path.name[:48]}.{uuid.uuid4().hex[:8]}.part")
    try:
        with draft.open("xb") as file:
            file.writelines(parts)
            if sync:
                file.flush()
                os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def check_output(path: str | os.PathLike[str], sources: Iterable[Path] = ()) -> Path:
    """Refuses a path that cannot be written, before the work that would fill it.

    Nor may it be one of `sources`, under any name, or lie in one that is a folder.
    """
    file = Path(path)
    try:
        if file.exists() and not file.is_file():
            raise InputError(f"Cannot write {file}: it is not a file.")
        if not file.parent.is_dir():
            raise InputError(f"Cannot write {file}: there is no folder {file.parent}.")
        for source in sources:
            if _same(file, source):
                raise InputError(f"Cannot write {file}: it is also an input, which would be lost.")
            if any(_same(folder, source) for folder in file.resolve().parents):
                raise InputError(
                    f"Cannot write {file}: it is inside {source}, all of which is read as input. "
                    "Write it elsewhere."
                )
    except OSError as error:
        raise InputError(f"Cannot write {file}: {error.strerror}.") from None
    return file


def check_outputs(outputs: Iterable[Path | None], sources: Iterable[Path]) -> None:
    """`check_output` for each, and no two may be the same file."""
    read, written = tuple(sources), set[Path]()
    for output in filter(None, outputs):
        if check_output(output, read).resolve() in written:
            raise InputError(f"{output} is named twice; writing it would destroy the other file.")
        written.add(output.resolve())


@contextmanager
def scratch_space() -> Iterator[None]:
    """Around writes to the temporary folder."""
    try:
        yield
    except OSError as error:
        raise HetqError(
            f"Cannot write to the temporary folder: {error.strerror}. hetq keeps a copy of the "
            "weights and the data there. Make room, or name another folder in TMPDIR."
        ) from None


def _same(first: Path, second: Path) -> bool:
    return first.exists() and second.exists() and first.samefile(second)


def write_output(path: str | os.PathLike[str], content: bytes) -> None:
    try:
        write_atomically(check_output(path), content)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}.") from None


def write_program(path: str | os.PathLike[str], pte: bytes | None, ptd: bytes | None) -> None:
    """Any weights go beside the program, and first, so that it is never there without them."""
    if ptd:
        write_output(Path(path).with_suffix(".ptd"), ptd)
    if pte:
        write_output(path, pte)
