"""Opening the zip archives that torch and NumPy write, within limits."""

import os
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from hetq.errors import HetqError, InputError, nearest
from hetq.inputs.limits import MAX_EXPANSION, MAX_GRAPH_BYTES, MAX_UNPACKED_BYTES, check_bytes


def require_path(path: Path) -> None:
    if not os.path.exists(path):  # noqa: PTH110 (`Path.exists` raises on a name that is too long)
        beside = [entry.name for entry in path.parent.glob(f"*{path.suffix}")]
        offer = f" {nearest(path.name, sorted(beside))}" if beside and path.suffix else ""
        raise InputError(f"There is no file {path}.{offer}")


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Reports whatever goes wrong while a file is parsed, and a file that changes meanwhile."""
    require_path(path)
    try:
        before = path.stat()
        yield
        after = path.stat()
    except HetqError:
        raise
    except MemoryError:
        raise InputError(f"There is not enough memory to read {path.name}.") from None
    except PermissionError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except Exception as error:
        # Damaged bytes make parsers fail in every way that there is.
        cause = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:200]}"
        raise InputError(
            f"{path.name} is damaged or cut short ({cause}). Save or copy it again."
        ) from error
    if (before.st_size, before.st_mtime_ns) != (after.st_size, after.st_mtime_ns):
        raise InputError(f"{path.name} changed while it was read. Open it again once it is saved.")


def open_archive(file: IO[bytes], name: str) -> zipfile.ZipFile:
    limit = min(MAX_UNPACKED_BYTES, max(MAX_GRAPH_BYTES, MAX_EXPANSION * file.seek(0, os.SEEK_END)))
    archive = zipfile.ZipFile(file)
    # If the end is cut off, `zipfile` finds the directory of an archive that is stored inside.
    if min((member.header_offset for member in archive.infolist()), default=0):
        raise EOFError("the archive's directory is missing")
    check_bytes(sum(member.file_size for member in archive.infolist()), limit, f"Unpacked, {name}")
    return archive
