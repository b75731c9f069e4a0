"""The panels of a program that hetq did not build."""

from collections.abc import Callable, Mapping

from hetq.ui.canvas.overlays import OVERLAYS, OverlayKind
from hetq.ui.panels.markup import render
from hetq.ui.panels.pages import PANELS
from hetq.ui.panels.seen.cost import cost
from hetq.ui.panels.seen.overview import overview
from hetq.ui.session.snapshot import Snapshot
from hetq.ui.session.tab import Tab


def pages(now: Snapshot) -> Mapping[str, Callable[[Tab], str]]:
    """Empty for a project, which has them all."""
    if not now.seen:
        return {}
    usual = {page: PANELS[page] for page in ("summary", "boundaries", "debug")}
    return {"explorer": overview, **usual} | ({"cost": cost} if now.seen.method.calls else {})


def overlays(now: Snapshot) -> Mapping[str, OverlayKind]:
    if not now.seen:
        return OVERLAYS
    lacking = "host_time", "requested" if now.seen.method.calls else "device_time"
    return {n: kind for n, kind in OVERLAYS.items() if not kind.needs_errors and n not in lacking}


def panel(tab: Tab) -> str:
    return pages(tab.now).get(tab.page, overview)(tab)


def curtain(tab: Tab) -> str:
    """For a script that gave no graph."""
    seen = tab.now.seen
    return render("seen/curtain", seen=seen) if seen and not seen.graph.nodes else ""
