"""Replacing an upstream function for the length of a `with` block."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from inspect import getattr_static
from typing import Any


@contextmanager
def wrapped(owner: Any, name: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """Calls of `owner.name` go to `wrapper`, with the original as its first argument."""
    stored, original = getattr_static(owner, name), getattr(owner, name)
    inherited = name not in vars(owner)

    def replacement(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    setattr(
        owner, name, staticmethod(replacement) if isinstance(stored, staticmethod) else replacement
    )
    try:
        yield
    finally:
        if inherited:
            delattr(owner, name)
        else:
            setattr(owner, name, stored)
