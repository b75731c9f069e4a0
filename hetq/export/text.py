"""Generated text, and the archives that it goes in."""

import io
import zipfile
from collections.abc import Mapping
from importlib.metadata import version
from pathlib import PurePosixPath

from jinja2 import Environment, PackageLoader, StrictUndefined

templates = Environment(
    loader=PackageLoader("hetq.export"),
    undefined=StrictUndefined,
    trim_blocks=True,
    keep_trailing_newline=True,
)
templates.filters["python"] = repr


def versions() -> str:
    return ", ".join(f"{name} {version(name)}" for name in ("executorch", "torch", "torchao"))


def zipped(files: Mapping[str, bytes]) -> bytes:
    """With an entry for each folder, without which Python imports no namespace package from it."""
    folders = {str(folder) for name in files for folder in PurePosixPath(name).parents} - {"."}
    with zipfile.ZipFile(archive := io.BytesIO(), "w", zipfile.ZIP_DEFLATED, True, 1) as out:
        for folder in sorted(folders):
            out.mkdir(folder)
        for name, content in files.items():
            out.writestr(name, content)
    return archive.getvalue()
