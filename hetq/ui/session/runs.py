"""The runs of scripts that this process has watched, and the projects that go on from them."""

from hashlib import sha256
from pathlib import Path

from hetq.saving import Sources, data_folder
from hetq.seen.files import inspect, is_program
from hetq.seen.values import Seen

_runs: dict[str, Seen] = {}
_continued: dict[str, tuple[str, Seen]] = {}


def offer(seen: Seen) -> str:
    """Gives the name under which the app opens it."""
    _runs[name := f"{seen.name} (watched)"] = seen
    return name


def read_only(model: str) -> Seen | None:
    """None if the name is that of a model."""
    return _runs.get(model) or (inspect(model) if is_program(model) else None)


def go_on(name: str, seen: Seen) -> Sources:
    """The files outlast this process, so the project can be opened again like any other."""
    from hetq.seen.continuing import save

    key = sha256(repr((Path.cwd(), name, seen.method.name)).encode()).hexdigest()[:16]
    sources = save(seen, data_folder() / "watched" / key, replace=True)
    _continued[sources.model] = name, seen
    return sources


def origin_of(sources: Sources) -> tuple[str, Seen] | None:
    """The run that a project went on from, with its name."""
    return _continued.get(sources.model)
