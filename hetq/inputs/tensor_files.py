"""The tensors in the archives that torch writes, read without running anything."""

import os
import pickle
import re
import struct
import zipfile
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch

from hetq.errors import InputError
from hetq.inputs.archives import open_archive

_ALIGNMENT = 64
_MOST_THREADS = 4
_BYTES_PER_THREAD = 2**25
_LOCAL_HEADER = struct.Struct("<26xHH")
"""What precedes a member's bytes, down to the lengths of its name and its extra field."""


def read_members(
    path: Path, archive: zipfile.ZipFile, names: Iterable[str]
) -> dict[str, memoryview]:
    """Writable copies of members.

    A mapped file would crash the process or change its weights when the user saves over it. The
    cost of a copy is in page faults, so it goes to one block, which gets huge pages, in threads.
    """
    members = [archive.getinfo(name) for name in dict.fromkeys(names)]
    spans = [-(-member.file_size // _ALIGNMENT) * _ALIGNMENT for member in members]
    block = np.empty(sum(spans) + _ALIGNMENT, np.uint8)
    starts = accumulate(spans, initial=-block.ctypes.data % _ALIGNMENT)
    views = {
        member.filename: block.data[start : start + member.file_size]
        for member, start in zip(members, starts, strict=False)
    }

    def copy(share: list[zipfile.ZipInfo]) -> None:
        with path.open("rb") as file:
            for member in share:
                view = views[member.filename]
                if _stream(file, archive, member).readinto(view) < member.file_size:
                    raise EOFError(f"{member.filename} ends early")

    threads = min(_MOST_THREADS, 1 + block.size // _BYTES_PER_THREAD)
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(copy, (members[first::threads] for first in range(threads))))
    return views


def _stream(file: IO[bytes], archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> Any:
    """Like torch, this reads a member that is not compressed straight from the file."""
    if member.compress_type != zipfile.ZIP_STORED:
        return archive.open(member)
    file.seek(member.header_offset)
    file.seek(sum(_LOCAL_HEADER.unpack(file.read(_LOCAL_HEADER.size))), os.SEEK_CUR)
    return file


def load_tensors(file: IO[bytes], name: str, mapped: Path | None = None) -> Any:
    """What `torch.save` wrote, if that is only tensors and plain containers."""
    if zipfile.is_zipfile(file):
        open_archive(file, name)
    else:
        mapped = None
    file.seek(0)
    try:
        return torch.load(mapped or file, "cpu", weights_only=True, mmap=mapped is not None)
    except pickle.UnpicklingError as error:
        found = re.search(r"GLOBAL (\S+)", str(error))
        raise InputError(
            f"{name} holds pickled Python objects{f' ({found[1]})' if found else ''}, which could "
            "run code. Save plain tensors, in tuples, lists or dicts."
        ) from None
