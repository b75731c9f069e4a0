"""One canvas: a view, the groups that are open in it, and the tables that draw it."""

from collections.abc import Iterable, Iterator, Mapping, Set
from functools import partial
from itertools import accumulate
from typing import Any

from hetq.errors import InputError
from hetq.graph.hierarchy import Item
from hetq.graph.layout import Point
from hetq.graph.model import Stage
from hetq.graph.outline import Frame, Outline, Rect
from hetq.results.result import Result
from hetq.ui.canvas.overlays import Overlay
from hetq.ui.canvas.paint import Painter
from hetq.ui.canvas.scene import describe, measure
from hetq.ui.canvas.views import View

_MOST_TO_REVEAL = 40
"""A larger selection is shown by the closed groups that hold it."""


class Pane:
    def __init__(self, stage: Stage, room: Point | None = None) -> None:
        self.stage = stage
        self.room = room
        """The part of the canvas that a fitted graph may fill, in pixels."""
        self.view: View | None = None
        self.outline: Outline | None = None
        self.untouched = True
        """Until the user moves or opens something, the overview follows the canvas's size."""
        self.stale = False
        """Whether the view is of an earlier plan."""
        self.failure: str | None = None
        self._frames: dict[Frame, dict[str, Any]] = {}
        self._painter: Painter | None = None
        self._paint: dict[str, dict[str, Any]] = {}
        self._marks: dict[str, tuple[Set[str], list[int]]] = {}

    def load(self, view: View) -> None:
        """Shows a view, with the same groups open as in the one before."""
        before, self.view = self.outline, view
        self.outline = Outline(view.tree, partial(measure, view))
        self._marks = {}
        if before and not self.untouched:
            self.outline.show(before.open, self.room)
        else:
            self.overview()

    def overview(self) -> None:
        if self.outline and self.room:
            self.outline.show_overview(self.room)
            self.untouched = True

    def item(self, id: str) -> Item:
        if not self.view or id not in self.view.tree.items:
            raise InputError("That part of the graph is no longer there.")
        return self.view.tree.items[id]

    def names(self, items: Iterable[Item]) -> set[str]:
        """The ATen nodes that items stand for."""
        if not (view := self.view):
            return set()
        return view.with_guests(name for i in items for name in view.origins[i.start : i.end])

    def indices(self, names: Set[str]) -> list[int]:
        shown = self.view.with_hosts(names) if self.view else names
        return [i for i, key in enumerate(self.view.keys if self.view else ()) if key in shown]

    def reveal(self, names: Set[str]) -> Rect | None:
        indices = self.indices(names)
        if not self.outline or not indices:
            return None
        self.untouched = False
        if len(indices) <= _MOST_TO_REVEAL:
            self.outline.reveal(indices)
        return self.outline.bounds(indices)

    def tables(
        self,
        result: Result | None,
        overlay: Overlay,
        marks: Mapping[str, Set[str]],
        linked: bool = True,
    ) -> dict[str, Mapping[str, Any]]:
        """`frames` by open group, `paint` by item, and for each mark the items that have it."""
        view, outline = self.view, self.outline
        if not view or not outline:
            return {name: {} for name in ("frames", "paint", *marks)}
        painted = self._frames
        self._frames = {f: painted.get(f) or describe(view, f) for f in outline.frames()}
        if not self._painter or not self._painter.serves(view, result, overlay, linked):
            self._painter, self._paint, painted = Painter(view, result, overlay, linked), {}, {}
        self._repaint(self._painter, painted.keys())
        return {
            "frames": {frame.group.id: scene for frame, scene in self._frames.items()},
            "paint": self._paint,
            **{mark: self._marked(view, mark, names) for mark, names in marks.items()},
        }

    def _repaint(self, painter: Painter, painted: Set[Frame]) -> None:
        """Only the frames that came or went. A table that was sent is never changed in place."""
        if painted == self._frames.keys():
            return
        self._paint = dict(self._paint)
        for item in _children(painted - self._frames.keys()):
            del self._paint[item.id]
        new = _children(frame for frame in self._frames if frame not in painted)
        self._paint.update((item.id, painter.paint(item)) for item in new)

    def _marked(self, view: View, mark: str, names: Set[str]) -> dict[str, str]:
        if not names:
            return {}
        if mark not in self._marks or self._marks[mark][0] is not names:
            shown = view.with_hosts(names)
            hits = accumulate((key in shown for key in view.keys), initial=0)
            self._marks[mark] = names, list(hits)
        counts = self._marks[mark][1]
        return {
            item.id: "all" if count + view.origins[start:end].count(None) >= end - start else "some"
            for item in _children(self._frames)
            if (count := counts[end := item.end] - counts[start := item.start])
        }


def _children(frames: Iterable[Frame]) -> Iterator[Item]:
    return (item for frame in frames for item in frame.group.children)
