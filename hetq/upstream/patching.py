"""Replacing an upstream function for the length of a `with` block."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from inspect import Parameter, getattr_static, signature
from typing import Any


class Misfit(Exception):
    """The installed library is not the one that a patch was written for."""


@contextmanager
def wrapped(owner: Any, name: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """Calls of `owner.name` go to `wrapper`, with the original as its first argument."""
    _check(owner, name, wrapper)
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


def _check(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """The function must be there, and the wrapper must take some call that it takes."""
    place = f"{getattr(owner, '__name__', owner)}.{name}"
    if not callable(original := getattr(owner, name, None)):
        raise Misfit(f"{place} is gone")
    theirs = signature(original).parameters.values()
    ours = list(signature(wrapper).parameters.values())[1:]
    open_ended = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
    if any(each.kind in open_ended for each in (*theirs, *ours)):
        return
    if not sum(each.default is Parameter.empty for each in theirs) <= len(ours) <= len(theirs):
        raise Misfit(f"{place} takes other arguments: {signature(original)}")
