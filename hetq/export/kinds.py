"""The exports that are made from a linked program, by name."""

from hetq.errors import InputError, nearest
from hetq.export.built import Built
from hetq.export.etrecord import etrecord
from hetq.export.firmware import firmware
from hetq.export.script import script

_MAKERS = {"script": script, "etrecord": etrecord, "firmware": firmware}


def export(kind: str, built: Built, stem: str) -> dict[str, bytes]:
    """Files by name, the main one first."""
    if kind not in _MAKERS:
        raise InputError(f"There is no export {kind!r}. {nearest(kind, _MAKERS)}")
    return _MAKERS[kind](built, stem)
