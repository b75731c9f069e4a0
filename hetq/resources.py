"""The files that ship with hetq but are not part of the package's code."""

from pathlib import Path

_PACKAGE = Path(__file__).resolve().parent


def resource(relative: str) -> Path:
    """`app.py`, or a path below `pages` or `assets`: in the wheel, or in a checkout."""
    installed = (_PACKAGE / "assets").is_dir()
    return (_PACKAGE if installed else _PACKAGE.parent) / relative
