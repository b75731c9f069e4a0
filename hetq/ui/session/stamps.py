"""Tells whether files have changed since they were read, without reading them again."""

from contextlib import suppress
from pathlib import Path

from hetq.errors import InputError
from hetq.inputs.sources import files_of


class Stamps:
    def __init__(self) -> None:
        self._taken: dict[str, object] = {}

    def take(self, *sources: str | None) -> None:
        self._taken |= {source: _stamp(source) for source in sources if source}

    def take_new(self, *sources: str | None) -> None:
        """For data that came back with a project or by an undo."""
        self.take(*(source for source in sources if source not in self._taken))

    def fresh(self, *sources: str | None) -> bool:
        """One that was never stamped counts as changed."""
        return all(self._taken.get(source) == _stamp(source) for source in sources if source)


def _stamp(source: str) -> list[tuple[Path, int, int, int]]:
    """Unlike the time of modification, that of the last change cannot be copied with a file."""
    with suppress(InputError, OSError):
        files = (file for top in files_of(source) for file in (top, *sorted(top.rglob("*"))))
        return [(f, (s := f.stat()).st_size, s.st_mtime_ns, s.st_ctime_ns) for f in files]
    return []
