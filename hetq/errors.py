"""The errors that hetq shows to users, without a traceback."""

from collections.abc import Iterable
from difflib import get_close_matches

NAME_THE_LIBRARY = (
    "Name its library with --operators LIBRARY, or with hetq.load_operators in your factory."
)
"""For an operator that is not known."""


class HetqError(Exception):
    """Something that the user can act on. The message says what failed and what to do next."""


class InputError(HetqError):
    """A model, data, a plan or an argument cannot be used. The CLI exits with 2."""


class Superseded(HetqError):
    """The plan was edited, or the project closed, while this work was under way."""

    def __init__(self, why: str = "The plan or the data changed before this work was done."):
        super().__init__(why)


def nearest(name: str, valid: Iterable[str]) -> str:
    """A sentence that offers the valid name closest to a wrong one."""
    names = list(dict.fromkeys(valid))
    close = get_close_matches(name, names, n=1, cutoff=0)
    offer = f"Did you mean {close[0]!r}?" if close else "There are none."
    return f"{offer} Choose from: {', '.join(names)}." if 1 < len(names) <= 8 else offer
