"""Writing files so that a reader sees the old contents or the new, and never a part."""

import os
import uuid
from pathlib import Path

from hetq.errors import InputError


def write_atomically(path: Path, *parts: bytes, sync: bool = True) -> None:
    path = path.resolve()
    draft = path.with_name(f"{path.name}.{uuid.uuid4().hex[:8]}.part")
    try:
        with draft.open("xb") as file:
            file.writelines(parts)
            if sync:
                file.flush()
                os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def check_output(path: str | os.PathLike[str]) -> Path:
    """Refuses a path that cannot be written, before the work that would fill it."""
    file = Path(path)
    if file.exists() and not file.is_file():
        raise InputError(f"Cannot write {file}: it is not a file.")
    if not file.parent.is_dir():
        raise InputError(f"Cannot write {file}: there is no folder {file.parent}.")
    return file


def write_output(path: str | os.PathLike[str], content: bytes) -> None:
    try:
        write_atomically(check_output(path), content)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}.") from None
