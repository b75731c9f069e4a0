"""Finds the function that a message names, and checks its arguments."""

from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

from pydantic import ValidationError, validate_call

from hetq.errors import InputError
from hetq.ui.session.tab import Tab

Handler = TypeVar("Handler", bound=Callable[..., None])

_HANDLERS: dict[str, Callable[..., None]] = {}


def gesture(handler: Handler) -> Handler:
    _HANDLERS[handler.__name__] = handler
    return handler


@cache
def _checked(name: str) -> Callable[..., None]:
    """Made at the first use, so that the first picture does not wait for all of them."""
    return validate_call(config={"arbitrary_types_allowed": True})(_HANDLERS[name])


def perform(tab: Tab, message: dict[str, Any]) -> None:
    name = message.pop("do", None)
    if name not in _HANDLERS:
        raise InputError(f"The page sent an unknown gesture, {name!r}. Reload it.")
    # A pane can close while a gesture in it is on its way.
    if message.get("pane", 0) in range(len(tab.panes)):
        try:
            _checked(name)(tab, **message)
        except ValidationError:
            raise InputError(f"The page sent a malformed {name!r}. Reload it.") from None
