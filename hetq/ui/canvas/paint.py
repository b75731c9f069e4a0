"""The part of a picture that follows the plan: colours, warnings and boundaries."""

from collections import Counter, defaultdict
from functools import lru_cache
from typing import Any

from hetq.graph.hierarchy import Item
from hetq.results.result import Boundary, Result
from hetq.ui import text
from hetq.ui.canvas.overlays import Overlay
from hetq.ui.canvas.views import View


@lru_cache(maxsize=1024)
def _node_paint(colour: str | None, note: str | None, moved: bool, pending: bool) -> dict[str, Any]:
    """Thousands of ops look alike, and the same object needs no comparing with what was sent."""
    return {"colour": colour, "note": note, "moved": int(moved), "predicted": pending}


def _pill(boundary: Boundary) -> str:
    if boundary.kind != "float":
        return "int" if boundary.kind == "direct" else "dq→q"
    return {(True, False): "dq", (False, True): "q"}.get(boundary.quantized, "float")


class Painter:
    """Paints each item once for a result and an overlay.

    Until the program is `linked`, its pills are marked as a guess and it has no rescales.
    """

    def __init__(self, view: View, result: Result | None, overlay: Overlay, linked: bool) -> None:
        self._view, self._result, self._overlay, self._linked = view, result, overlay, linked
        placements = [result.nodes.get(name or "") if result else None for name in view.origins]
        self._classes = [overlay.classes.get(name or "") for name in view.origins]
        if view.homes and overlay.by_target:
            self._classes = [home if home in overlay.legend else None for home in view.homes]
        self._moved = [bool(p and p.fell_back) for p in placements]
        if view.homes:
            pairs = zip(placements, view.homes, strict=True)
            self._moved = [bool(p and home and home != p.requested) for p, home in pairs]
        predicted = bool(result and result.state == "predicted")
        self._pending = [bool(predicted and p and not p.confirmed) for p in placements]
        self._crossings: dict[str, dict[str, str]] = defaultdict(dict)
        for boundary in result.boundaries if result and view.stage == "aten" else ():
            self._mark(boundary)
        delegates = result.delegates if result and linked and view.stage == "edge" else ()
        self._rescales = Counter(each.node for one in delegates for each in one.rescales)
        self._last = {name: at for at, name in enumerate(view.origins)} if self._rescales else {}
        self._painted: dict[str, dict[str, Any]] = {}

    def serves(self, view: View, result: Result | None, overlay: Overlay, linked: bool) -> bool:
        same = view is self._view and result is self._result and overlay is self._overlay
        return same and linked == self._linked

    def paint(self, item: Item) -> dict[str, Any]:
        if item.id not in self._painted:
            paint = self._group(item) if item.children else self._node(item.start)
            if item.id in self._crossings:
                paint = paint | {"boundaries": self._crossings[item.id], "linked": self._linked}
            self._painted[item.id] = paint
        return self._painted[item.id]

    def _node(self, index: int) -> dict[str, Any]:
        label, notes = self._classes[index], self._overlay.notes
        origin = self._view.origins[index] or ""
        note = label if notes is None else notes.get(origin)
        # An op's rescales are counted once, on the last of its parts.
        if origin in self._rescales and self._last[origin] == index and self._overlay.by_target:
            note = text.count(self._rescales[origin], "rescale")
        return _node_paint(
            label and self._overlay.legend[label],
            note,
            self._moved[index],
            self._pending[index],
        )

    def _group(self, item: Item) -> dict[str, Any]:
        span, legend = slice(item.start, item.end), self._overlay.legend
        counts = Counter(self._classes[span])
        mix = {label: counts[label] for label in legend if label in counts}
        total = sum(mix.values())
        paint: dict[str, Any] = {
            "moved": sum(self._moved[span]),
            "predicted": any(self._pending[span]),
            "mix": [(legend[label], round(n / total, 3)) for label, n in mix.items()] or None,
        }
        if mix and self._overlay.ranked:
            paint["colour"] = legend[list(mix)[-1]]
        elif len(mix) == 1:
            paint |= {"colour": legend[next(iter(mix))], "note": next(iter(mix))}
        return paint

    def _mark(self, boundary: Boundary) -> None:
        """Puts the boundary on each box that its tensor enters on the way to a reader."""
        tree = self._view.tree
        if (source := tree.index.get(boundary.tensor)) is None:
            return  # it is in a method that is not shown
        for reader in (i for name in boundary.consumers for i in self._view.parts(name)):
            for item in tree.lineage(reader):
                if item.start > source:
                    self._crossings[item.id][boundary.tensor] = _pill(boundary)
