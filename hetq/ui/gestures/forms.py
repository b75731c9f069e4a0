"""Reads what was typed into a form. An error names the field as the form does."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from hetq.errors import InputError
from hetq.ui.panels.labels import FIGURES
from hetq.ui.session.tab import Tab

Schema = TypeVar("Schema", bound=BaseModel)


def typed_path(typed: str) -> str | None:
    """No shell has expanded what is typed in the page."""
    path = typed.strip()
    return (str(Path.home() / path[2:]) if path.startswith("~/") else path) or None


def typed_numbers(fields: Mapping[str, str], prefix: str) -> dict[str, float]:
    """The fields with this prefix that are not empty. The plan's schema judges the values."""
    numbers = {}
    for key, typed in fields.items():
        if (name := key.removeprefix(prefix)) != key and typed.strip():
            try:
                numbers[name] = float(typed)
            except ValueError:
                hint = " Use a point for decimals, and no commas." if "," in typed else ""
                raise InputError(
                    f"{FIGURES.get(key, name)}: {typed.strip()!r} is not a number.{hint}"
                ) from None
    return numbers


def typed_figures(kind: type[Schema], fields: Mapping[str, str], prefix: str) -> Schema | None:
    """None if all the fields with this prefix are empty."""
    numbers = typed_numbers(fields, prefix)
    return checked(kind, numbers, lambda key: FIGURES.get(prefix + key, key)) if numbers else None


def checked(kind: type[Schema], values: Mapping[str, Any], label: Callable[[str], str]) -> Schema:
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        first = error.errors()[0]
        problem = first["msg"].removeprefix("Value error, ").replace("Input should", "it should")
        if first["type"] == "missing":
            problem = "it must be filled in too"
        where = f"{label(str(first['loc'][0]))}: " if first["loc"] else ""
        raise InputError(f"{where}{problem}.") from None


@contextmanager
def errors_in_dialog(tab: Tab) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        if not tab.dialog:
            raise
        tab.dialog = replace(tab.dialog, error=str(error))
