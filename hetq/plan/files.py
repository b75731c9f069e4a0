"""Reading a plan, with errors that name the place and the cure."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from hetq.errors import InputError, nearest
from hetq.plan.schema import Plan, Require, Rule, Target

PlanSource = Plan | Mapping[str, Any] | str | os.PathLike[str]

_SECTIONS: dict[int | str, type[BaseModel]] = {"targets": Target, "rules": Rule, "require": Require}


def load_plan(source: PlanSource) -> Plan:
    """A plan from a path, a dict or a `Plan`."""
    if isinstance(source, Plan):
        return source
    if isinstance(source, Mapping):
        return _validate(source, "plan")
    try:
        return parse_plan(Path(source).read_bytes(), os.fspath(source))
    except OSError as error:
        raise InputError(f"Cannot read the plan {source}: {error.strerror}.") from None


def parse_plan(text: str | bytes, name: str = "plan") -> Plan:
    """A plan from JSON text. Errors begin with `name`."""
    try:
        return _validate(json.loads(text), name)
    except ValueError as error:
        raise InputError(f"{name} is not valid JSON: {error}.") from None


def _validate(content: object, name: str) -> Plan:
    try:
        return Plan.model_validate(content)
    except ValidationError as error:
        raise InputError("\n".join(f"{name}: {_explain(e)}" for e in error.errors())) from None


def _explain(error: ErrorDetails) -> str:
    path = error["loc"]
    place = "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in path).lstrip(".")
    message = error["msg"].removeprefix("Value error, ")
    if error["type"] == "extra_forbidden":
        section = _SECTIONS[path[0]] if len(path) > 1 else Plan
        message = f"unknown key. {nearest(str(path[-1]), section.model_fields)}"
    return f"{place}: {message}" if place else message
