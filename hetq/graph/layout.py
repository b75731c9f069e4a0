"""Places the boxes of one group in rows, and routes the wires between them.

Graphviz orders each row and sets the x coordinates. Heights are kept from it, because an open
group can be taller than its limits allow. Results are cached by structure, so repeated blocks
are laid out once.
"""

import math
import threading
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

import pygraphviz

Point = tuple[float, float]

HEADER = 28
"""The height of an open group's title."""
_PADDING = 14
_GAP = 34
"""Between rows: room for a tensor's shape and a boundary's mark."""
_GAP_ABOVE_GROUP = 22
_GUTTER = 44
_LANE = 7
_LABEL = 90
_WIRE_WIDTH = 6
_SPACING = 19
_MOST_FOR_DOT = 500
"""Vertices. Graphviz takes seconds for a few thousand."""
_POINTS_PER_INCH = 72
_GRAPHVIZ = threading.Lock()  # Graphviz keeps global state.


class Box(NamedTuple):
    width: float
    height: float
    open: bool = False


class Link(NamedTuple):
    """A wire. A negative end is a port of the group: `~k` is its k-th entry or exit."""

    tail: int
    head: int
    tensor: int
    """Links of one tensor have the same number."""
    tail_x: float | None = None
    head_x: float | None = None
    """Where the wire meets an open box, from the box's left side."""


class Wire(NamedTuple):
    path: str
    """SVG path data."""
    start: Point
    end: Point
    side: int = 1
    """Where a label beside its start is clear of other wires: 1 for right, -1 for left."""


class Drawing(NamedTuple):
    """All coordinates count from the group's top left corner."""

    width: float
    height: float
    corners: tuple[Point, ...]
    wires: tuple[Wire, ...]
    entries: tuple[float, ...]
    exits: tuple[float, ...]


class _Grid(NamedTuple):
    """Vertices are the boxes, and then a waypoint for each port and each row that a wire passes."""

    rows: tuple[tuple[int, ...], ...]
    """The first holds the entries and the last the exits."""
    row_of: tuple[int, ...]
    x: tuple[float, ...]
    widths: tuple[float, ...]
    routes: tuple[tuple[int, ...], ...]


@lru_cache(maxsize=4096)
def arrange(
    boxes: tuple[Box, ...], links: tuple[Link, ...], breaks: tuple[int, ...] | None = None
) -> Drawing:
    """Draws a group. With `breaks` it has no frame, and those rows each begin a new column."""
    grid = _grid(boxes, links)
    heights = _row_heights(grid, boxes)
    framed = breaks is None
    lefts, tops, columns = [], [], []
    x: float = _PADDING if framed else 0
    for first, last in pairwise([0, *(breaks or ()), len(grid.rows)]):
        low, high = _extent(grid, first, last)
        y: float = 0
        for row in range(first, last):
            if row == len(grid.rows) - 1:
                y += _PADDING + 4 if framed else 0
            elif row == 1 or row == first:
                y += HEADER + 18 if framed and row else 0
            else:
                y += _gap_above(grid, boxes, row)
            lefts.append(x - low)
            tops.append(y)
            y += heights[row]
        columns += [(x + high - low, y)] * (last - first)
        x += high - low + _GUTTER
    centres = [round(at + lefts[row]) for at, row in zip(grid.x, grid.row_of, strict=True)]
    corners = tuple(
        (centres[v] - box.width / 2, tops[grid.row_of[v]]) for v, box in enumerate(boxes)
    )

    tails = _spread(boxes, centres, [(route[0], route[1]) for route in grid.routes], 0)
    heads = _spread(boxes, centres, [(route[-1], route[-2]) for route in grid.routes], 52)
    lanes: dict[int, dict[int, int]] = defaultdict(dict)
    wires = []
    turns: dict[float, list[Point]] = defaultdict(list)
    for link, route, tail, head in zip(links, grid.routes, tails, heads, strict=True):
        xs: list[float] = [tail, *(centres[v] for v in route[1:-1]), head]
        if link.tail_x is not None:
            xs[0] = corners[link.tail][0] + link.tail_x
        if link.head_x is not None:
            xs[-1] = corners[link.head][0] + link.head_x
        first = grid.row_of[route[0]]
        start = (xs[0], tops[first] + (boxes[link.tail].height if link.tail >= 0 else 0))
        path = f"M{start[0]:.0f} {start[1]:.0f}"
        for row, (x0, x1) in enumerate(pairwise(xs), first):
            y0, y1 = tops[row] + heights[row], tops[row + 1]
            if row + 1 in (breaks or ()):
                lane = lanes[row].setdefault(link.tensor, len(lanes[row])) % 3 * _LANE
                path += _wrap(x0, x1, columns[row][0] + _GUTTER / 2 + lane, y0, lane)
            elif x0 != x1:
                y0 = max(y0, y1 - _GAP)
                middle = (y0 + y1) / 2
                turns[y1].append((min(x0, x1), max(x0, x1)))
                path += f"V{y0:.0f}C{x0:.0f} {middle:.0f} {x1:.0f} {middle:.0f} {x1:.0f} {y1:.0f}"
        end = (xs[-1], tops[grid.row_of[route[-1]]])
        wires.append(Wire(f"{path}V{end[1]:.0f}", start, end))

    return Drawing(
        width=columns[-1][0] + (_PADDING if framed else 0),
        height=max(bottom for _, bottom in columns),
        corners=corners,
        wires=tuple(wire._replace(side=_clear_side(wire.start, turns)) for wire in wires),
        entries=tuple(centres[v] for v in grid.rows[0]),
        exits=tuple(centres[v] for v in grid.rows[-1]),
    )


def column_breaks(boxes: tuple[Box, ...], links: tuple[Link, ...], room: Point) -> tuple[int, ...]:
    """Where to wrap a tall graph into columns, so that it fits `room` at the largest zoom."""
    grid = _grid(boxes, links)
    heights = [
        height + _gap_above(grid, boxes, row) if height else 0
        for row, height in enumerate(_row_heights(grid, boxes))
    ]
    crossing = defaultdict(set)
    for link, route in zip(links, grid.routes, strict=True):
        for vertex in route[1:]:
            crossing[grid.row_of[vertex]].add(link.tensor)
    rows = range(2, len(heights) - 2)  # The outputs get no column to themselves.
    narrow = max(2, min((len(crossing[row]) for row in rows), default=0))

    def wrap(limit: float) -> tuple[int, ...]:
        breaks, used = [], sum(heights[:2])
        for row in rows:
            if used + heights[row] > limit and len(crossing[row]) <= narrow:
                breaks.append(row)
                used = 0
            used += heights[row]
        return tuple(breaks)

    def merit(breaks: tuple[int, ...]) -> tuple[float, int, float]:
        spans = list(pairwise([0, *breaks, len(heights)]))
        width = sum(high - low + _GUTTER for low, high in (_extent(grid, *s) for s in spans))
        height = max(sum(heights[first:last]) for first, last in spans)
        zoom = min(1, room[0] / max(width - _GUTTER, 1), room[1] / max(height, 1))
        return round(math.log(zoom) * 25), -len(breaks), -height

    return max({wrap(sum(heights) * 0.93**step) for step in range(56)}, key=merit)


def _clear_side(start: Point, turns: Mapping[float, Sequence[Point]]) -> int:
    """`turns` has the spans of the curves that end at each height."""
    x, spans = start[0], turns.get(start[1] + _GAP, ())
    right = sum(max(0, min(high, x + _LABEL) - max(low, x)) for low, high in spans)
    left = sum(max(0, min(high, x) - max(low, x - _LABEL)) for low, high in spans)
    return -1 if right > left else 1


def _wrap(x0: float, x1: float, gutter: float, bottom: float, lane: float) -> str:
    """From the foot of one column up the gutter to the head of the next."""
    turns = "q0 9 9 9", "q9 0 9-9", "q0-9 9-9", "q9 0 9 9"
    return (
        f"V{bottom + 14 + lane:.0f}{turns[0]}H{max(gutter - 9, x0 + 9):.0f}{turns[1]}"
        f"V{-18 - lane:.0f}{turns[2]}H{x1 - 9:.0f}{turns[3]}"
    )


def _spread(
    boxes: Sequence[Box], centres: Sequence[int], ends: Sequence[tuple[int, int]], pitch: float
) -> list[float]:
    """An x for each (vertex, other end): along the box's side, so that the wires do not cross."""
    xs: list[float] = [centres[vertex] for vertex, _ in ends]
    meeting = defaultdict(list)
    for wire, (vertex, other) in enumerate(ends):
        if vertex < len(boxes):
            meeting[vertex].append((centres[other], wire))
    for vertex, wires in meeting.items():
        step = min(pitch, boxes[vertex].width / (len(wires) + 0.5))
        for slot, (_, wire) in enumerate(sorted(wires)):
            xs[wire] += round((slot - (len(wires) - 1) / 2) * step)
    return xs


def _row_heights(grid: _Grid, boxes: Sequence[Box]) -> list[float]:
    return [max((boxes[v].height for v in row if v < len(boxes)), default=0) for row in grid.rows]


def _gap_above(grid: _Grid, boxes: Sequence[Box], row: int) -> float:
    only_groups = all(boxes[v].open for v in grid.rows[row] if v < len(boxes))
    return _GAP_ABOVE_GROUP if only_groups else _GAP


def _extent(grid: _Grid, first: int, last: int) -> Point:
    vertices = [v for row in grid.rows[first:last] for v in row]
    return (
        min((grid.x[v] - grid.widths[v] / 2 for v in vertices), default=0),
        max((grid.x[v] + grid.widths[v] / 2 for v in vertices), default=0),
    )


def _grid(boxes: Sequence[Box], links: Sequence[Link]) -> _Grid:
    starts: dict[tuple[int, float | None], int] = {}
    trunks = tuple(
        (link.tail, link.head, starts.setdefault((link.tail, link.tail_x), len(starts)))
        for link in links
    )
    return _solve(tuple(box.width for box in boxes), trunks)


@lru_cache(maxsize=4096)
def _solve(widths: tuple[float, ...], links: tuple[tuple[int, int, int], ...]) -> _Grid:
    """Links are (tail, head, trunk). Those that leave from one point share their waypoints."""
    row_of = _rank(len(widths), [(tail, head) for tail, head, _ in links])
    last = max(row_of, default=0) + 1

    def waypoint(row: int) -> int:
        row_of.append(row)
        return len(row_of) - 1

    entries = [waypoint(0) for _ in {tail for tail, _, _ in links if tail < 0}]
    exits = [waypoint(last) for _ in {head for _, head, _ in links if head < 0}]
    trunks: dict[tuple[int, int], int] = {}
    routes = []
    for tail, head, trunk in links:
        tail, head = entries[~tail] if tail < 0 else tail, exits[~head] if head < 0 else head
        passed = range(row_of[tail] + 1, row_of[head])
        trunks.update({(trunk, r): waypoint(r) for r in passed if (trunk, r) not in trunks})
        routes.append((tail, *(trunks[trunk, row] for row in passed), head))

    rows: list[list[int]] = [[] for _ in range(last + 1)]
    for vertex, row in enumerate(row_of):
        rows[row].append(vertex)
    all_widths = (*widths, *[_WIRE_WIDTH] * (len(row_of) - len(widths)))
    # Heavy edges are drawn straight: the main path first, then long wires.
    weights = {
        step: 12 if len(route) == 2 else 1 if route[0] in step or route[-1] in step else 16
        for route in routes
        for step in pairwise(route)
    }
    x = (_dot if len(row_of) <= _MOST_FOR_DOT else _packed)(all_widths, rows, weights)
    return _Grid(tuple(map(tuple, rows)), tuple(row_of), x, all_widths, tuple(routes))


def _rank(count: int, links: Sequence[tuple[int, int]]) -> list[int]:
    """Rows from 1: each box as high as it can go, but side chains next to what reads them."""
    before: list[set[int]] = [set() for _ in range(count)]
    after: list[set[int]] = [set() for _ in range(count)]
    for tail, head in links:
        if tail >= 0 and head >= 0:
            before[head].add(tail)
            after[tail].add(head)
    fed = {head for tail, head in links if tail < 0}
    rows: list[int] = []
    loose: list[bool] = []
    for box in range(count):
        rows.append(1 + max((rows[tail] for tail in before[box]), default=0))
        loose.append(box not in fed and all(loose[t] and len(after[t]) == 1 for t in before[box]))
    for box in reversed(range(count)):
        if loose[box] and after[box]:
            rows[box] = min(rows[head] for head in after[box]) - 1
    return rows


def _packed(
    widths: Sequence[float], rows: Sequence[Sequence[int]], weights: dict[tuple[int, int], int]
) -> tuple[float, ...]:
    """Each row side by side, in the order of what feeds it."""
    feeder = {head: tail for tail, head in weights}
    x = [0.0] * len(widths)
    for row in rows:
        left = -sum(widths[vertex] + _LANE for vertex in row) / 2
        for vertex in sorted(row, key=lambda v: x[feeder[v]] if v in feeder else math.inf):
            x[vertex] = left + widths[vertex] / 2
            left += widths[vertex] + _LANE
    return tuple(x)


def _dot(
    widths: Sequence[float], rows: Sequence[Sequence[int]], weights: dict[tuple[int, int], int]
) -> tuple[float, ...]:
    if all(len(row) <= 1 for row in rows):
        return (0,) * len(widths)
    source = "".join(
        [
            f"digraph{{splines=none;nslimit=8;nodesep={_SPACING / _POINTS_PER_INCH:.3f};",
            'node[shape=box,fixedsize=true,label=""];',
            *(f"{v}[width={width / _POINTS_PER_INCH:.3f}];" for v, width in enumerate(widths)),
            *("{rank=same;" + ";".join(map(str, row)) + "}" for row in rows if len(row) > 1),
            *(f"{tail}->{head}[weight={weight}];" for (tail, head), weight in weights.items()),
            "}",
        ]
    )
    with _GRAPHVIZ:
        graph = pygraphviz.AGraph(string=source)
        plain = graph.draw(format="plain", prog="dot").decode()
        graph.close()
    fields = (line.split() for line in plain.splitlines() if line.startswith("node"))
    x = {int(name): float(at) * _POINTS_PER_INCH for _, name, at, *_ in fields}
    return tuple(x[vertex] for vertex in range(len(widths)))
