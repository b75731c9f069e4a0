"""A build whose files are as they were in an earlier one. Answering it needs no torch."""

import hashlib
import os
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path

import xxhash

from hetq.backends import registry
from hetq.files import visible_files
from hetq.inputs.sources import EXAMPLE, files_of, parse_source
from hetq.jobs import operators
from hetq.jobs.cache import Cache, cache_folder
from hetq.jobs.job import key_of
from hetq.plan import Plan
from hetq.results.result import Result

_MOST_BYTES = 4 << 30


def is_only_data(model: str) -> bool:
    """Whether opening it runs no code of the user's."""
    return parse_source(model).kind in ("file", "demo") and not operators.named()


class EarlierBuild:
    """Only files are known to give the same again. Code, or a model hub, may give anything."""

    def __init__(self, model: str, plan: Plan, data: Sequence[str | None], all_samples: bool):
        self._model, self._data, self._asked = model, data, (plan, all_samples)
        self._cache = Cache(cache_folder() / "results", memory_bytes=0)
        self._key = self._present_key()

    def result(self) -> Result | None:
        return self._cache.get(self._key) if self._key else None

    def keep(self, result: Result) -> None:
        """Unless a file has changed while it was being built."""
        if self._key and result.pte and self._key == self._present_key():
            self._cache.put(self._key, result)

    def _present_key(self) -> str | None:
        plan, all_samples = self._asked
        if not is_only_data(self._model):
            return None
        named = (name for name in self._data if name and name != EXAMPLE)
        places = [*files_of(self._model), *map(Path, map(os.path.expanduser, named))]
        try:
            groups = [list(visible_files(p)) if p.is_dir() else [p] for p in places]
            files = [file for group in groups for file in group]
            if not all(map(Path.is_file, files)) or sum(map(_size, files)) > _MOST_BYTES:
                return None
            contents = [[(file, _digest(file)) for file in group] for group in groups]
        except OSError:
            return None  # reading it will say why
        targets = [(one, one.kind.missing()) for one in registry.adapters(plan).values()]
        asked = self._model, self._data, plan.to_json(), registry.profile_of(plan), all_samples
        return key_of(asked, targets, contents, version("pillow"))


def _size(file: Path) -> int:
    return file.stat().st_size


def _digest(file: Path) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, xxhash.xxh3_128).hexdigest()
