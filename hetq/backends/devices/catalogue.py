"""Finding and reading profiles: hetq's own, those in the user's data folder, and any by path."""

import json
import os
from collections import Counter
from functools import lru_cache
from pathlib import Path
from typing import Any

import platformdirs
from pydantic import ValidationError
from pydantic_core import ErrorDetails

from hetq.backends.devices.profile import Memories, Profile
from hetq.errors import InputError, nearest
from hetq.plan import Target

HOST = "host"
"""The computer that hetq runs on."""

_BUILT_IN = Path(__file__).with_name("profiles")
_MOST_BYTES = 2**20
_FAMILIES = ("computer", "phone", "embedded")
_KEYS = {"memory": Memories.model_fields, "targets": Target.model_fields}


def load_profile(name: str) -> Profile:
    """By its name, or by the path of a `.json` file."""
    if name.lower().endswith(".json"):
        return _read(Path(name))
    if name not in (files := _files()):
        raise InputError(f"There is no device {name!r}. {nearest(name, files)}")
    return _read(files[name])


def known() -> dict[str, Profile]:
    """Those that have a name and can be read, family by family."""
    found = {name: each for name, each in _tried().items() if isinstance(each, Profile)}
    return dict(sorted(found.items(), key=lambda item: _FAMILIES.index(item[1].family)))


def broken() -> list[str]:
    """Why each of the user's profiles that cannot be read cannot."""
    return [str(each) for each in _tried().values() if isinstance(each, InputError)]


def _tried() -> dict[str, Profile | InputError]:
    tried: dict[str, Profile | InputError] = {}
    for name, file in _files().items():
        try:
            tried[name] = _read(file)
        except InputError as error:
            tried[name] = error
    return tried


def _files() -> dict[str, Path]:
    data = os.environ.get("HETQ_DATA_DIR") or platformdirs.user_data_dir("hetq")
    folders = _BUILT_IN, Path(data, "devices")
    return {file.stem: file for folder in folders for file in sorted(folder.glob("*.json"))}


def _read(file: Path) -> Profile:
    try:
        if not file.is_file():
            raise InputError(f"There is no profile file {file}.")
        with file.open("rb") as stream:
            return _parse(stream.read(_MOST_BYTES + 1), str(file))
    except OSError as error:
        raise InputError(f"Cannot read the profile {file}: {error.strerror}.") from None


@lru_cache(maxsize=64)
def _parse(content: bytes, name: str) -> Profile:
    if len(content) > _MOST_BYTES:
        raise InputError(f"{name} is over 1 MiB, which is the limit for a profile.")
    try:
        # As JSON, strict mode takes a list for a tuple, but not `true` or "25" for a number.
        plain = json.dumps(json.loads(content, object_pairs_hook=_once_each))
        return Profile.model_validate_json(plain, strict=True)
    except ValidationError as error:
        # A misspelt key is also a missing one, and the first says more.
        first = min(error.errors(), key=lambda entry: entry["type"] != "extra_forbidden")
        raise InputError(f"{name}: {_explained(first)}") from None
    except UnicodeError:
        raise InputError(f"{name} is not UTF-8 text. Save it as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{name} is not valid JSON: {error}.") from None


def _once_each(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    for key, times in Counter(key for key, _ in pairs).items():
        if times > 1:
            raise ValueError(f"the key {key!r} is there {times} times")
    return dict(pairs)


def _explained(error: ErrorDetails) -> str:
    place = [str(key) for key in error["loc"]]
    message = error["msg"].removeprefix("Value error, ").rstrip(".") + "."
    if error["type"] == "extra_forbidden":
        keys = _KEYS.get(place[0], ()) if len(place) > 1 else Profile.model_fields
        message = f"unknown key. {nearest(place[-1], keys)}"
    return f"{'.'.join(place)}: {message}" if place else message
