"""The exports that are made from a linked program."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from hetq.analysis.placed import PlacedModel
from hetq.compile.engine import Engine
from hetq.errors import InputError, nearest
from hetq.inputs import Model
from hetq.jobs.job import Work


@dataclass(frozen=True)
class Built:
    """`linked` is `confirmed` with its integer hand-offs."""

    engine: Engine
    model: Model
    confirmed: PlacedModel
    linked: PlacedModel
    work: Work


def export(kind: str, built: Built, stem: str) -> dict[str, bytes]:
    """Files by name, the main one first."""
    from hetq.export.etrecord import etrecord
    from hetq.export.script import script

    makers: Mapping[str, Callable[[Built, str], dict[str, bytes]]] = {
        "script": script,
        "etrecord": etrecord,
    }
    if kind not in makers:
        raise InputError(f"There is no export {kind!r}. {nearest(kind, makers)}")
    return makers[kind](built, stem)
