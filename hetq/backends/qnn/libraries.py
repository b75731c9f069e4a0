"""Finding and loading Qualcomm's libraries: those of the user's SDK, or else of `hetq[qnn]`."""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from importlib.metadata import PackageNotFoundError, distribution
from pathlib import Path

PACKAGE = "onnxruntime-qnn"
_SERIES = "2.7."
"""It has QNN 2.51. With 2.53, ExecuTorch 1.6 fails to create the device."""
_FILES = "libQnnSystem.so", "libQnnHtp.so"
_INSTALL = "pip install 'hetq[qnn]'"


@dataclass(frozen=True)
class Found:
    folder: Path | None
    words: str
    """Where they are from, or without a folder, what is needed."""


@cache
def find() -> Found:
    if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        return Found(None, "Linux on x86-64")
    if root := os.environ.get("QNN_SDK_ROOT"):
        folder = Path(root, "lib", "x86_64-linux-clang").absolute()
        if lacking := _lacking(folder):
            return Found(None, f"{lacking}: correct QNN_SDK_ROOT, or unset it and {_INSTALL}")
        # The size tells apart two SDKs that were put in one place, whose results differ.
        size = (folder / _FILES[-1]).stat().st_size
        return Found(folder, f"QNN_SDK_ROOT, {root} ({_FILES[-1]} of {size:,} bytes)")
    try:
        wheel = distribution(PACKAGE)
    except PackageNotFoundError:
        return Found(None, f"Qualcomm's libraries: {_INSTALL}, or set QNN_SDK_ROOT")
    folder = Path(str(wheel.locate_file("onnxruntime_qnn"))).absolute()
    if not wheel.version.startswith(_SERIES) or _lacking(folder):
        return Found(None, f"a whole {PACKAGE} {_SERIES}x, and {wheel.version} is here: {_INSTALL}")
    return Found(folder, f"{PACKAGE} {wheel.version}")


def _lacking(folder: Path) -> Path | None:
    return next((folder / name for name in _FILES if not (folder / name).is_file()), None)


def forbid_download() -> None:
    """ExecuTorch downloads an SDK unless the variable is set, if only to nothing."""
    os.environ.setdefault("QNN_SDK_ROOT", "")


@cache
def load() -> None:
    """ExecuTorch opens them by name, and the search path is fixed when a process starts. But a
    library that is loaded already is found by its name."""
    forbid_download()
    if not (found := find()).folder:
        raise OSError(f"Compiling for Hexagon needs {found.words}")
    for name in _FILES:
        ctypes.CDLL(str(found.folder / name))


@contextmanager
def keeping_mkldnn() -> Iterator[None]:
    """On an AMD host, Qualcomm's quantizer and lowering turn it off for the whole process."""
    import torch

    enabled = torch.backends.mkldnn.enabled
    try:
        yield
    finally:
        torch.backends.mkldnn.enabled = enabled
