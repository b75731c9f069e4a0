"""Reading a flatbuffer by the schema that ExecuTorch ships for it.

ExecuTorch's own readers import torch and copy every weight. This one imports nothing, reads only
the fields that are asked for, and raises on any offset that leaves the buffer.
"""

import re
from dataclasses import dataclass, field
from functools import cache
from importlib.resources import files
from struct import unpack_from
from typing import Any, NamedTuple

_SCALARS = {
    **dict(zip(("byte", "ubyte", "short", "ushort", "int", "uint"), "bBhHiI", strict=True)),
    **dict(zip(("int8", "uint8", "int16", "uint16", "int32", "uint32"), "bBhHiI", strict=True)),
    **dict(zip(("long", "ulong", "int64", "uint64"), "qQqQ", strict=True)),
    **{"bool": "?", "float": "f", "double": "d"},
}
_DECLARATION = re.compile(r"(enum|union|table)\s+(\w+)\s*(?::\s*(\w+)\s*)?\{([^}]*)\}")
_FIELD = re.compile(r"(\w+)\s*:\s*(\[?)\s*(\w+)\s*\]?\s*(?:=\s*([-\w.]+))?[^;]*;")
_MOST_WORK = 30_000_000
"""In elements. Tables may share their parts, so a small file can stand for an endless one."""
_TABLE_WORK = 20


class Exhausted(Exception):
    """The buffer stands for more than any real one does."""


class _Field(NamedTuple):
    slot: int
    type: str
    vector: bool
    default: Any


class Schema:
    def __init__(self, text: str) -> None:
        text = re.sub(r"//.*", "", text)
        self.root = re.findall(r"root_type\s+(\w+)", text)[-1]
        self.codes = dict(_SCALARS)
        self.enums: dict[str, dict[int, str]] = {}
        self.unions: dict[str, list[list[str]]] = {}
        self.tables: dict[str, dict[str, _Field]] = {}
        # Tables come last, as they name the others.
        for kind, name, base, body in sorted(_DECLARATION.findall(text), key=_is_table):
            members = [re.findall(r"-?\w+", each) for each in body.split(",") if each.strip()]
            if kind == "enum":
                self.codes[name], self.enums[name], number = _SCALARS[base], {}, -1
                for label, *given in members:
                    number = int(given[0]) if given else number + 1
                    self.enums[name][number] = label
            elif kind == "union":
                self.unions[name] = members
            else:
                self.tables[name] = self._fields(body)

    def _fields(self, body: str) -> dict[str, _Field]:
        fields, slot = {}, 1
        for name, bracket, kind, given in _FIELD.findall(body):
            slot += 2 if kind in self.unions else 1  # a union's tag has the slot before it
            default: Any = () if bracket else "" if kind == "string" else None
            if kind in self.codes and not bracket:
                number = float(given) if re.match(r"-?\d", given) else given == "true"
                default = number if self.codes[kind] in "fd?" else int(number)
                if labels := self.enums.get(kind):
                    default = given if given in labels.values() else labels.get(default)
            fields[name] = _Field(slot, kind, bool(bracket), default)
        return fields


def _is_table(declaration: tuple[str, ...]) -> bool:
    return declaration[0] == "table"


@dataclass(slots=True)
class _Source:
    data: memoryview
    schema: Schema
    work: int = 0
    vtables: dict[int, tuple[int, ...]] = field(default_factory=dict)

    def vtable(self, at: int) -> tuple[int, ...]:
        """Its own size and its table's, and then where each field lies. Many tables share one."""
        if at < 0:
            raise ValueError("a table lies outside the buffer")
        self.spend(slots := unpack_from("<H", self.data, at)[0] // 2)
        self.vtables[at] = unpack_from(f"<{slots}H", self.data, at)
        return self.vtables[at]

    def spend(self, work: int) -> None:
        self.work += work
        if self.work > _MOST_WORK:
            raise Exhausted


class Table:
    """Its fields are attributes. An enum is its label, and a vector of bytes is a view."""

    __slots__ = "_at", "_layout", "_offsets", "_source", "kind"

    def __init__(self, source: _Source, pointer: int, name: str, kind: str = "") -> None:
        source.spend(_TABLE_WORK)
        self.kind = kind or name
        """For a member of a union, its name there."""
        self._source, self._layout = source, source.schema.tables[name]
        self._at = pointer + unpack_from("<I", source.data, pointer)[0]
        vtable = self._at - unpack_from("<i", source.data, self._at)[0]
        self._offsets = source.vtables.get(vtable) or source.vtable(vtable)

    def fields(self) -> list[tuple[str, Any]]:
        return [(name, getattr(self, name)) for name in self._layout]

    def __getattr__(self, name: str) -> Any:
        if (declared := self._layout.get(name)) is None:
            raise AttributeError(f"{self.kind} has no {name}")
        slot, kind, vector, default = declared
        if not (offset := slot < len(self._offsets) and self._offsets[slot]):
            return default
        if vector:
            return self._vector(self._at + offset, kind)
        if members := self._source.schema.unions.get(kind):
            member = members[self._source.data[self._at + self._offsets[slot - 1]] - 1]
            return Table(self._source, self._at + offset, member[-1], member[0])
        return self._one(self._at + offset, kind)

    def _one(self, at: int, kind: str) -> Any:
        source = self._source
        if code := source.schema.codes.get(kind):
            [value] = unpack_from(f"<{code}", source.data, at)
            labels = source.schema.enums.get(kind)
            return labels.get(value, str(value)) if labels else value
        if kind == "string":
            source.spend(len(text := self._vector(at, "ubyte")))
            return str(text, "utf-8", "replace")
        return Table(source, at, kind)

    def _vector(self, at: int, kind: str) -> Any:
        data = self._source.data
        start = at + unpack_from("<I", data, at)[0] + 4
        [length] = unpack_from("<I", data, start - 4)
        if start + length > len(data):
            raise ValueError("a vector runs past the end")
        if kind == "ubyte":
            return data[start : start + length]
        self._source.spend(length)
        if code := self._source.schema.codes.get(kind):
            return unpack_from(f"<{length}{code}", data, start)
        return [self._one(start + 4 * index, kind) for index in range(length)]


@cache
def _schema(paths: tuple[str, ...]) -> Schema:
    return Schema("".join((files("executorch") / path).read_text("utf-8") for path in paths))


def root(data: memoryview, *schemas: str) -> Table:
    """`schemas` are paths within ExecuTorch's package, with the one that names the root last."""
    schema = _schema(schemas)
    return Table(_Source(data, schema), 0, schema.root)
