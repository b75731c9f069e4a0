"""What each gesture means. The browser sends `{"do": name, ...arguments}`."""

from collections.abc import Callable
from dataclasses import replace
from typing import Annotated, Any, Literal, TypeVar

from pydantic import Field, ValidationError, validate_call

from hetq.errors import InputError
from hetq.graph import selection
from hetq.graph.layout import Point
from hetq.graph.model import Stage
from hetq.plan import Plan
from hetq.ui import text
from hetq.ui.canvas.overlays import OVERLAYS
from hetq.ui.canvas.views import STAGES, aten_view
from hetq.ui.gestures import costing, forms, planning
from hetq.ui.panels.pages import PANELS
from hetq.ui.panels.summary import COLUMNS
from hetq.ui.session.tab import LEAST_ZOOM, Dialog, Tab, TableOrder

Handler = TypeVar("Handler", bound=Callable[..., None])
Pixels = Annotated[float, Field(ge=1, le=1e5)]
Growth = Literal["enclosing", "between", "upstream", "downstream", "same_op", "same_place"]

_HANDLERS: dict[str, Callable[..., None]] = {}


def gesture(handler: Handler) -> Handler:
    _HANDLERS[handler.__name__] = validate_call(config={"arbitrary_types_allowed": True})(handler)
    return handler


def perform(tab: Tab, message: dict[str, Any]) -> None:
    name = message.pop("do", None)
    if name not in _HANDLERS:
        raise InputError(f"The page sent an unknown gesture, {name!r}. Reload it.")
    # A pane can close while a gesture in it is on its way.
    if message.get("pane", 0) in range(len(tab.panes)):
        try:
            _HANDLERS[name](tab, **message)
        except ValidationError:
            raise InputError(f"The page sent a malformed {name!r}. Reload it.") from None


for _form in (
    forms.open_dialog,
    forms.open_files,
    forms.reopen,
    forms.target_dialog,
    forms.target_draft,
    forms.save_target,
    forms.remove_target,
    *planning.GESTURES,
    *costing.GESTURES,
):
    gesture(_form)


# Looking


@gesture
def page(tab: Tab, page: str, overlay: str) -> None:
    if page in PANELS:
        tab.page = page
    if tab.compared and page != "plan":
        tab.compare(None)
    colour_by(tab, overlay)


@gesture
def colour_by(tab: Tab, value: str) -> None:
    if value in OVERLAYS:
        tab.overlay_name = value


@gesture
def drawn(tab: Tab) -> None:
    tab.drawn = True
    tab.studio.painted()


@gesture
def resize(tab: Tab, pane: int, room: tuple[Pixels, Pixels]) -> None:
    shown = tab.panes[pane]
    changed, shown.room = shown.room != room, room
    if changed and shown.untouched:
        depth(tab, "overview", pane)


@gesture
def moved(tab: Tab, pane: int) -> None:
    tab.panes[pane].untouched = False


@gesture
def toggle(tab: Tab, pane: int, id: str) -> None:
    shown = tab.panes[pane]
    if shown.outline and shown.item(id).children:
        shown.outline.show(shown.outline.open ^ {id})
        shown.untouched = False
        # The inspector lists the rescales of what is selected.
        names = shown.names([shown.item(id)])
        if shown.stage == "edge" and id in shown.outline.open and tab.rescales(names):
            tab.select(names)


@gesture
def depth(tab: Tab, depth: Literal["overview", "all", "none"], pane: int = 0) -> None:
    shown = tab.panes[pane]
    if depth == "overview":
        shown.overview()
    elif shown.outline:
        groups = shown.outline.hierarchy.groups if depth == "all" else ()
        shown.outline.show((group.id for group in groups), shown.room)
        shown.untouched = False
    tab.fit(pane, LEAST_ZOOM[depth])


@gesture
def fit(tab: Tab, pane: int = 0, everything: bool = False) -> None:
    if tab.selection and not everything:
        tab.reveal(range(len(tab.panes)))
    else:
        tab.fit(pane)


@gesture
def stage(tab: Tab, pane: int, stage: Stage) -> None:
    tab.set_stages(stage if at == pane else shown.stage for at, shown in enumerate(tab.panes))


@gesture
def split(tab: Tab) -> None:
    first = tab.panes[0].stage
    other = next(stage for stage in STAGES if stage != first)
    tab.compared = None
    tab.set_stages([first] if len(tab.panes) > 1 else [first, other])


@gesture
def help(tab: Tab) -> None:
    tab.dialog = Dialog("help")


@gesture
def escape(tab: Tab) -> None:
    if tab.dialog:
        tab.dialog = None
    elif tab.now.model:
        tab.select(())


@gesture
def sort(tab: Tab, column: str) -> None:
    if column in COLUMNS:
        again = column == tab.order.column
        tab.order = TableOrder(
            column, not tab.order.descending if again else COLUMNS[column].numeric
        )


@gesture
def turn(tab: Tab, page: Annotated[int, Field(ge=0)]) -> None:
    tab.order = replace(tab.order, page=page)


# Selecting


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
                tab.focus = node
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
    tab.select(node.name for node in tab.now.graph.ops)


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
    tab.select(selection.search(tab.now.graph, tab.query), reveal=True)


@gesture
def menu(tab: Tab, pane: int, id: str | None, at: Point) -> None:
    _take(tab, pane, id)
    if tab.selection:
        tab.dialog = Dialog("menu", {"at": at})


# Placing


@gesture
def grab(tab: Tab, pane: int, id: str) -> None:
    _take(tab, pane, id)
    tab.dragging = True


@gesture
def hover(tab: Tab, target: str | None) -> None:
    tab.hovered = target


@gesture
def drop(tab: Tab, target: str | None) -> None:
    tab.dragging, tab.hovered, tab.previews = False, None, {}
    if target is not None:
        place(tab, target)


@gesture
def place(tab: Tab, target: str) -> None:
    _place(tab, lambda plan: target)


@gesture
def place_by_number(tab: Tab, number: Annotated[int, Field(ge=1)]) -> None:
    _place(tab, lambda plan: dict(enumerate(plan.targets, 1)).get(number))


@gesture
def undo(tab: Tab) -> None:
    def act() -> None:
        if tab.studio.now.opened.can_undo:
            tab.studio.edit("Undo", lambda project: project.undo())

    tab.once_open(act)


@gesture
def redo(tab: Tab) -> None:
    def act() -> None:
        if tab.studio.now.opened.can_redo:
            tab.studio.edit("Redo", lambda project: project.redo())

    tab.once_open(act)


@gesture
def build(tab: Tab) -> None:
    tab.download_revision = tab.now.revision


# Findings


@gesture
def show_finding(tab: Tab, key: str) -> None:
    tab.select(tab.now.finding(key).nodes, reveal=True)
    tab.finding = key


@gesture
def fix(tab: Tab, key: str, label: str) -> None:
    finding = tab.now.finding(key)
    if chosen := next((each for each in finding.fixes if each.label == label), None):
        tab.studio.edit(label, lambda project: project.edit(chosen.plan))
        tab.select(finding.nodes, reveal=True)


def _place(tab: Tab, choose: Callable[[Plan], str | None]) -> None:
    """The target is chosen once there is a plan, but the ops are those selected now."""
    ops = tab.selected_ops
    if not ops:
        raise InputError("Select some ops first, then place them.")

    def act() -> None:
        if (target := choose(tab.studio.now.plan)) is not None:
            label = f"Place {text.count(len(ops), 'op')} on {target}"
            tab.studio.edit(label, lambda project: project.place_selection(target, ops))

    tab.once_open(act)


def _take(tab: Tab, pane: int, id: str | None) -> None:
    """Pressing on something outside the selection selects it."""
    shown = tab.panes[pane]
    shown.untouched = False
    if id and not (names := shown.names([shown.item(id)])) <= tab.selection:
        tab.select(names)


def _follow(tab: Tab, pane: int) -> None:
    tab.reveal((other for other in range(len(tab.panes)) if other != pane), gently=True)
