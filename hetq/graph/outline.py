"""Which groups of a hierarchy are open, and where everything in sight then lies."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from hetq.graph.hierarchy import CONSTANTS, Hierarchy, Item
from hetq.graph.layout import Box, Drawing, Link, Point, arrange, column_breaks

READABLE_ZOOM = 0.72
_MOST_AT_FIRST = 160


class Rect(NamedTuple):
    x: float
    y: float
    width: float
    height: float


@dataclass(frozen=True, slots=True, eq=False)
class Frame:
    """An open group. It stays the same object for as long as it looks the same."""

    group: Item
    boxes: tuple[Box, ...]
    links: tuple[Link, ...]
    tensors: tuple[int, ...]
    """For each `Link.tensor`, the index of the node that makes it."""
    drawing: Drawing


class Outline:
    """`measure` gives the size of a node or of a closed group."""

    def __init__(self, hierarchy: Hierarchy, measure: Callable[[Item], Box]) -> None:
        self.hierarchy = hierarchy
        self.open: frozenset[str] = frozenset()
        self._measure = measure
        self._frames: dict[str, Frame] = {}
        self._breaks: tuple[int, ...] = ()

    def show(self, groups: Iterable[str], room: Point | None = None) -> None:
        """Opens just these groups. Given `room`, also wraps the columns anew to fill it."""
        items = self.hierarchy.items
        wanted = frozenset(id for id in groups if id in items and items[id].children)
        for changed in wanted ^ self.open:
            for item in self.hierarchy.lineage(items[changed].start):
                if item.id == changed:
                    break
                self._frames.pop(item.id, None)
        self.open = wanted
        self._frames.pop("", None)
        if room:
            boxes, links, _ = self._contents(self.hierarchy.root)
            self._breaks = column_breaks(boxes, links, room)

    def show_overview(self, room: Point) -> None:
        """Opens as much as stays readable in `room`: whole levels, then one of each repeat."""
        best: frozenset[str] = frozenset()
        level = _worth_opening([self.hierarchy.root])
        while level:
            repeats = self.hierarchy.repeats
            examples = [item for item in level if repeats[item.id][0] is item]
            commonest = max(level, key=lambda item: len(repeats[item.id]) * item.size)
            for groups in (level, examples, [commonest]):
                if groups and self._fits(best | {item.id for item in groups}, room):
                    best = self.open
                    break
            else:
                break
            level = _worth_opening(groups)
        self.show(best, room)

    def reveal(self, nodes: Iterable[int]) -> None:
        """Opens the groups around these nodes."""
        around = {item.id for index in nodes for item in self.hierarchy.lineage(index)}
        self.show(self.open | around)

    def frame(self, group: Item) -> Frame:
        if group.id not in self._frames:
            boxes, links, tensors = self._contents(group)
            drawing = arrange(boxes, links, None if group.id else self._breaks)
            self._frames[group.id] = Frame(group, boxes, links, tensors, drawing)
        return self._frames[group.id]

    def frames(self) -> Iterator[Frame]:
        """The frames in sight, parents first."""
        pending = [self.hierarchy.root]
        while pending:
            group = pending.pop()
            yield self.frame(group)
            pending += [child for child in group.children if child.id in self.open]

    def placed(self) -> Iterator[tuple[Item, Rect]]:
        """The nodes and closed groups in sight, and where they are."""
        origins: dict[str, Point] = {"": (0, 0)}
        for frame in self.frames():
            left, top = origins[frame.group.id]
            parts = zip(frame.group.children, frame.boxes, frame.drawing.corners, strict=True)
            for item, box, (x, y) in parts:
                if box.open:
                    origins[item.id] = (left + x, top + y)
                else:
                    yield item, Rect(left + x, top + y, box.width, box.height)

    def inside(self, polygon: Sequence[Point]) -> list[Item]:
        """The nodes and closed groups whose centre lies in a polygon."""
        return [
            item
            for item, (x, y, width, height) in self.placed()
            if _contains(polygon, x + width / 2, y + height / 2)
        ]

    def bounds(self, nodes: Collection[int] = ()) -> Rect:
        """The rectangle around the boxes that hold these nodes, or around everything."""
        if not nodes:
            drawing = self.frame(self.hierarchy.root).drawing
            return Rect(0, 0, drawing.width, drawing.height)
        wanted = set(nodes)
        rects = [
            r for item, r in self.placed() if not wanted.isdisjoint(range(item.start, item.end))
        ]
        left, top = min(r.x for r in rects), min(r.y for r in rects)
        right, bottom = max(r.x + r.width for r in rects), max(r.y + r.height for r in rects)
        return Rect(left, top, right - left, bottom - top)

    def _fits(self, groups: frozenset[str], room: Point) -> bool:
        if sum(len(self.hierarchy.items[id].children) for id in groups) > _MOST_AT_FIRST:
            return False
        self.show(groups, room)
        _, _, width, height = self.bounds()
        return width * READABLE_ZOOM <= room[0] and height * READABLE_ZOOM <= room[1]

    def _contents(self, group: Item) -> tuple[tuple[Box, ...], tuple[Link, ...], tuple[int, ...]]:
        ports = self.hierarchy.ports
        own = ports(group)
        makers: dict[int, tuple[int, float | None]] = {
            tensor: (~slot, None) for slot, tensor in enumerate(own.entries)
        }
        numbers: dict[int, int] = {}
        boxes, links = [], []

        def link(tensor: int, head: int, head_x: float | None) -> None:
            tail, tail_x = makers[tensor]
            links.append(Link(tail, head, numbers.setdefault(tensor, len(numbers)), tail_x, head_x))

        for position, child in enumerate(group.children):
            inner = self.frame(child).drawing if child.id in self.open else None
            boxes.append(Box(inner.width, inner.height, True) if inner else self._measure(child))
            entries, exits, _ = ports(child)
            for slot, tensor in enumerate(entries):
                link(tensor, position, inner.entries[slot] if inner else None)
            for slot, tensor in enumerate(exits):
                makers[tensor] = (position, inner.exits[slot] if inner else None)
        for slot, tensor in enumerate(own.exits):
            link(tensor, ~slot, None)
        return tuple(boxes), tuple(links), tuple(numbers)


def _worth_opening(parents: Iterable[Item]) -> list[Item]:
    children = (child for parent in parents for child in parent.children)
    return [child for child in children if child.children and child.type != CONSTANTS]


def _contains(polygon: Sequence[Point], x: float, y: float) -> bool:
    """A ray from a point inside crosses the border an odd number of times."""
    crossings = sum(
        (y0 > y) != (y1 > y) and x < x0 + (y - y0) * (x1 - x0) / (y1 - y0)
        for (x0, y0), (x1, y1) in zip(polygon, [*polygon[1:], *polygon[:1]], strict=True)
    )
    return crossings % 2 == 1
