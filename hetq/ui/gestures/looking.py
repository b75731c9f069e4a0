"""Moving about: pages, panes, groups and overlays."""

from dataclasses import replace
from typing import Annotated, Literal

from pydantic import Field

from hetq.graph.model import Stage
from hetq.ui.canvas.overlays import OVERLAYS
from hetq.ui.gestures.registry import gesture
from hetq.ui.panels.pages import PANELS
from hetq.ui.panels.summary import COLUMNS
from hetq.ui.session.tab import LEAST_ZOOM, Dialog, Tab, TableOrder

Pixels = Annotated[float, Field(ge=1, le=1e5)]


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
    other = next((stage for stage in tab.stages if stage != first), first)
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


@gesture
def draft(tab: Tab, form: str, name: str, value: str) -> None:
    tab.drafts.note(form, name, value)


@gesture
def discard(tab: Tab, form: str) -> None:
    tab.drafts.drop(form)
    tab.plan_error = None
