"""Choosing ops. A selection is of the user's own ops, whichever view it is made in."""

from typing import Literal

from hetq.errors import InputError
from hetq.graph import selection
from hetq.graph.layout import Point
from hetq.ui.canvas.views import aten_view
from hetq.ui.gestures.registry import gesture
from hetq.ui.session.tab import Dialog, Tab

Growth = Literal["enclosing", "between", "upstream", "downstream", "same_op", "same_place"]


@gesture
def click(tab: Tab, pane: int, id: str | None, add: bool = False) -> None:
    shown = tab.panes[pane]
    item = shown.item(id) if id else None
    names = shown.names([item] if item else [])
    if add:
        tab.select(tab.selection - names if names <= tab.selection else tab.selection | names)
    else:
        tab.select(names)
        if item and not item.children and shown.view:
            node = shown.view.tree.nodes[item.start]
            if shown.stage != "aten" or node.name not in names:
                tab.focus = shown, node
    _follow(tab, pane)


@gesture
def enclose(tab: Tab, pane: int, polygon: list[Point], add: bool = False) -> None:
    shown = tab.panes[pane]
    names = shown.names(shown.outline.inside(polygon) if shown.outline else [])
    tab.select(tab.selection | names if add else names)
    _follow(tab, pane)


@gesture
def grow(tab: Tab, how: Growth) -> None:
    if len(tab.selection) < (2 if how == "between" else 1):
        raise InputError("Select two ops first." if how == "between" else "Select an op first.")
    views = (pane.view for pane in tab.panes if pane.view and pane.stage == "aten")
    tree = (next(views, None) or aten_view(tab.now.graph)).tree
    tab.select(getattr(selection, how)(tree, tab.selection))


@gesture
def select_all(tab: Tab) -> None:
    graph = tab.now.graph
    tab.select(graph.methods.get(tab.method or "") or (node.name for node in graph.ops))


@gesture
def show(tab: Tab, nodes: list[str]) -> None:
    tab.select(nodes, reveal=True)


@gesture
def select_class(tab: Tab, label: str) -> None:
    tab.select(name for name, each in tab.overlay.classes.items() if each == label)


@gesture
def select_target(tab: Tab, target: str) -> None:
    placements = tab.result.nodes.values() if tab.result else ()
    tab.select(node.name for node in placements if node.actual == target)


@gesture
def select_delegate(tab: Tab, index: int) -> None:
    if tab.result and index in range(len(tab.result.delegates)):
        tab.select(tab.result.delegates[index].nodes, reveal=True)


@gesture
def search(tab: Tab, value: str) -> None:
    tab.query = value


@gesture
def select_found(tab: Tab) -> None:
    """A q/dq node that was found gives the op whose tensor it converts."""
    found, views = tab.found, (pane.view for pane in tab.panes if pane.view)
    makers = {n.origin or "" for view in views for n in view.tree.nodes if n.name in found}
    tab.select(found | makers, reveal=True)


@gesture
def menu(tab: Tab, pane: int, id: str | None, at: Point) -> None:
    _take(tab, pane, id)
    if tab.selection:
        tab.dialog = Dialog("menu", {"at": at})


@gesture
def grab(tab: Tab, pane: int, id: str) -> None:
    _take(tab, pane, id)
    tab.dragging = True


@gesture
def show_finding(tab: Tab, key: str) -> None:
    tab.select(tab.now.finding(key).nodes, reveal=True)
    tab.finding = key


def _take(tab: Tab, pane: int, id: str | None) -> None:
    """Pressing on something outside the selection selects it. A q/dq node stands for no op."""
    shown = tab.panes[pane]
    shown.untouched = False
    names = shown.names([shown.item(id)]) if id else tab.selection
    if not names or not names <= tab.selection:
        tab.select(names)


def _follow(tab: Tab, pane: int) -> None:
    tab.reveal((other for other in range(len(tab.panes)) if other != pane), gently=True)
