"""A call into a backend's SDK, as a value that hetq can both make and write into a script."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pkgutil import resolve_name
from typing import Any


@dataclass(frozen=True)
class Call:
    """`Call("my_sdk:Partitioner", (2,))` stands for `Partitioner(2)`, imported from `my_sdk`.

    An argument is a literal, another `Call`, or a list of these.
    """

    name: str
    args: tuple[Any, ...] = ()
    kwargs: Mapping[str, Any] = field(default_factory=dict)

    def make(self) -> Any:
        keywords = {key: _made(value) for key, value in self.kwargs.items()}
        return resolve_name(self.name)(*map(_made, self.args), **keywords)

    def imports(self) -> Iterator[str]:
        module, _, path = self.name.partition(":")
        yield f"from {module} import {path.partition('.')[0]}"
        for argument in (*self.args, *self.kwargs.values()):
            for each in argument if isinstance(argument, list) else [argument]:
                if isinstance(each, Call):
                    yield from each.imports()

    def __repr__(self) -> str:
        """As Python source."""
        keywords = (f"{key}={value!r}" for key, value in self.kwargs.items())
        return f"{self.name.partition(':')[2]}({', '.join([*map(repr, self.args), *keywords])})"


def _made(argument: Any) -> Any:
    if isinstance(argument, list):
        return list(map(_made, argument))
    return argument.make() if isinstance(argument, Call) else argument
