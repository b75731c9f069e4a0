"""Storing once the bytes that both a portable kernel and a delegate read, as a tied table's.

The emitter keeps kernels' constants in the first segment of a `.pte`, and each of a delegate's
named weights in a segment of its own. A segment is only an offset and a size, so one can lie
inside the first.
"""

import struct
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from executorch.exir._serialize._flatbuffer_program import _patch_generated_flatbuffer_aliases
from executorch.exir._serialize._program import _get_extended_header
from executorch.exir._serialize.generated.executorch_flatbuffer.Program import Program
from executorch.exir.schema import DataLocation

_LEAST_BYTES = 16 << 10
_ALIGNMENT = 128
_HEADER_AT = 8


def with_shared_constants(pte: bytes) -> bytes:
    if not (header := _get_extended_header(pte)):
        return pte
    _patch_generated_flatbuffer_aliases()
    base = header.segment_base_offset
    program = Program.GetRootAs(head := bytearray(pte[:base]))
    segments, constants = _items(program, "Segments"), program.ConstantSegment()
    spans = [(segment.Offset(), segment.Size()) for segment in segments]
    if not constants or constants.SegmentIndex() or not all(size for _, size in spans):
        return pte
    data, starts = memoryview(pte)[base:], _items(constants, "Offsets")
    rooms = list(zip(starts, [*starts[1:], spans[0][1]], strict=False))
    placed, kept, end, saved = [], list[Any](), 0, 0
    for number, (offset, size) in enumerate(spans):
        own = data[offset : offset + size]
        fitting = (at for at, to in rooms if number and _LEAST_BYTES <= size <= to - at)
        twin = next((at for at in fitting if pte.startswith(own, base + at)), None)
        if twin is None:
            kept += [data[end:offset], own]
            placed.append((offset - saved, number))
        else:  # what follows moves up, and keeps its alignment
            saved += size - size % _ALIGNMENT
            kept += [data[end:offset], bytes(size % _ALIGNMENT)]
            placed.append((twin, number))
        end = offset + size
    if not saved:
        return pte

    def write(table: Any, field: int, layout: str, value: int) -> None:
        """The first segment's fields keep their values, which may be defaults and not stored."""
        if at := table._tab.Offset(4 + 2 * field):
            struct.pack_into(layout, head, table._tab.Pos + at, value)

    placed.sort()  # as the schema asks
    for segment, (offset, number) in zip(segments, placed, strict=True):
        write(segment, 0, "<Q", offset)
        write(segment, 1, "<Q", spans[number][1])
    numbers = {old: new for new, (_, old) in enumerate(placed)}
    for table, field, old in list(_references(program)):
        write(table, field, "<I", numbers[old])
    sized = replace(header, segment_data_size=end - saved).to_bytes()
    head[_HEADER_AT : _HEADER_AT + len(sized)] = sized
    return b"".join([head, *kept])


def _references(program: Any) -> Iterator[tuple[Any, int, int]]:
    """Each table that names a segment, with the number of that field and its value."""
    yield from ((named, 1, named.SegmentIndex()) for named in _items(program, "NamedData"))
    yield from ((held, 0, held.SegmentIndex()) for held in _items(program, "MutableDataSegments"))
    for method in _items(program, "ExecutionPlan"):
        for code in (delegate.Processed() for delegate in _items(method, "Delegates")):
            if code.Location() == DataLocation.SEGMENT:
                yield code, 1, code.Index()


def _items(table: Any, vector: str) -> list[Any]:
    return list(map(getattr(table, vector), range(getattr(table, f"{vector}Length")())))
