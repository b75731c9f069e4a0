"""Reading a plan, with errors that name the place and the cure."""

import json
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from hetq.errors import InputError, nearest
from hetq.plan.schema import Device, Plan, Require, Rule, Speed, Target, Transfers

PlanSource = Plan | Mapping[str, Any] | str | os.PathLike[str]
Place = tuple[int | str, ...]

MAX_BYTES = 8 * 2**20
MAX_DEPTH = 32
_MOST_ERRORS = 10
_BACKSLASHES = r"In a path, write / or \\ for each \."

_SECTIONS: dict[int | str, type[BaseModel]] = {
    "targets": Target,
    "rules": Rule,
    "require": Require,
    "device": Device,
}
_EXPECTED = {
    "tuple_type": "a list, in [ ]",
    "dict_type": "an object, in { }",
    "model_type": "an object, in { }",
    "string_type": "text, in quotes",
    "int_type": "a whole number",
    "float_type": "a number",
    "finite_number": "a finite number",
}


class _Pairs(list[tuple[str, Any]]):
    """A JSON object as it was written, with any key that is repeated."""


def load_plan(source: PlanSource) -> Plan:
    """A plan from a path, a dict or a `Plan`."""
    if isinstance(source, Plan):
        return source
    if isinstance(source, Mapping):
        return _validate(source, "plan")
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"A plan is a path, a dict or a Plan, not a {type(source).__name__}.")
    try:
        with Path(source).open("rb") as file:
            return parse_plan(file.read(MAX_BYTES + 1), os.fspath(source))
    except OSError as error:
        raise InputError(f"Cannot read the plan {source}: {error.strerror}.") from None


def parse_plan(text: str | bytes, name: str = "plan") -> Plan:
    """A plan from JSON text. Errors begin with `name`."""
    if len(text) > MAX_BYTES:
        raise InputError(f"{name} is over {MAX_BYTES // 2**20} MiB, which is the limit for a plan.")
    try:
        # Given bytes, `json` itself deals with a byte order mark and with UTF-16.
        encoded = text.encode() if isinstance(text, str) else text
        content = json.loads(encoded, object_pairs_hook=_Pairs)
    except RecursionError:
        raise InputError(f"{name} is nested over {MAX_DEPTH} levels deep.") from None
    except UnicodeError:
        raise InputError(f"{name} is not UTF-8 text. Save it as UTF-8.") from None
    except json.JSONDecodeError as error:
        raise InputError(f"{name} is not valid JSON: {error}.{_advice(error)}") from None
    except ValueError as error:
        raise InputError(f"{name} is not valid JSON: {error}.") from None
    return _validate(content, name)


def _advice(error: json.JSONDecodeError) -> str:
    before, after = error.doc[: error.pos].rstrip(), error.doc[error.pos :]
    if not error.doc.strip():
        return " It is empty."
    if "escape" in error.msg:
        return f" {_BACKSLASHES}"
    if after.startswith(("//", "/*", "#")):
        return " JSON has no comments."
    if "trailing comma" in error.msg or (before.endswith(",") and after.startswith(("]", "}"))):
        return " Remove the comma before the closing bracket."
    if after.startswith("```"):
        return " Remove the ``` lines around it."
    if after.startswith(("'", "“", "”")):
        return ' Use straight double quotes: ".'
    return ""


def _validate(content: object, name: str) -> Plan:
    try:
        plain = _plain(content, ())
        _check_version(plain)
        # As JSON, strict mode takes a list for a tuple, but not `true` or "25" for a number.
        return Plan.model_validate_json(json.dumps(plain), strict=True)
    except ValidationError as error:
        # A misspelt key is also a missing one, and the first says more.
        errors = sorted(error.errors(), key=lambda entry: entry["type"] != "extra_forbidden")
        lines = [_explain(entry) for entry in errors[:_MOST_ERRORS]]
    except InputError as error:
        lines = [str(error)]
    raise InputError("\n".join(f"{name}: {line}" for line in lines))


def _plain(value: object, place: Place) -> Any:
    """The value in dicts and lists, if it is JSON that can be read in only one way."""
    if len(place) > MAX_DEPTH:
        raise InputError(_at(place[:4], f"nested over {MAX_DEPTH} levels deep."))
    if isinstance(value, BaseModel):
        value = value.model_dump()
    if isinstance(value, _Pairs | Mapping):
        pairs = value if isinstance(value, _Pairs) else list(value.items())
        for key, count in Counter(key for key, _ in pairs).items():
            if count > 1:
                raise InputError(_at((*place, key), f"this key is there {count} times. Keep one."))
        return {str(key): _plain(entry, (*place, key)) for key, entry in pairs}
    if isinstance(value, list | tuple):
        return [_plain(entry, (*place, index)) for index, entry in enumerate(value)]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    # JSON reads the path "C:\temp\new" without complaint, as a tab and a line break.
    if "options" in place and isinstance(value, str) and set(value) & set("\b\f\n\r\t"):
        raise InputError(_at(place, f"{_shown(value)} holds a control character. {_BACKSLASHES}"))
    if value is None or isinstance(value, str | int | float):
        return value
    raise InputError(_at(place, f"a {type(value).__name__} cannot be written as JSON."))


def _check_version(content: Any) -> None:
    """Comes first, because a later version's keys would otherwise be reported as mistakes."""
    ours = Plan.model_fields["version"].default
    version = content.get("version", ours) if isinstance(content, dict) else ours
    if type(version) is int and version > ours:
        raise InputError(f"version: this hetq reads version {ours}, not {version}. Upgrade hetq.")
    if type(version) is not int or version != ours:
        raise InputError(f"version: expected {ours}, not {_shown(version)}.")


def _explain(error: ErrorDetails) -> str:
    place, kind = error["loc"], error["type"]
    message = error["msg"].removeprefix("Value error, ")
    if kind == "extra_forbidden":
        keys = (name for name, field in _section(place).model_fields.items() if not field.alias)
        message = f"unknown key. {nearest(str(place[-1]), keys)}"
    elif kind == "missing":
        message = "this key is missing."
    elif kind in _EXPECTED:
        message = f"expected {_EXPECTED[kind]}, not {_shown(error['input'])}."
    return _at(place, message)


def _section(place: Sequence[int | str]) -> type[BaseModel]:
    """The part of the schema that a key at this place belongs to."""
    match place[:-1]:
        case ("targets", _, "speed") | ("device", "cpu"):
            return Speed
        case ("device", "transfers"):
            return Transfers
        case (top, *_):
            return _SECTIONS[top]
    return Plan


def _shown(value: object) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= 40 else f"{text[:40]}…"


def _at(place: Sequence[int | str], message: str) -> str:
    path = "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in place).lstrip(".")
    return f"{path}: {message}" if path else message
