"""All that a tab shows, as tables for the browser."""

from collections.abc import Mapping, Set
from typing import Any

from hetq.analysis.fitting import lacks
from hetq.backends.registry import adapters, profile_of
from hetq.errors import InputError
from hetq.plan import Plan
from hetq.results.comparison import compare
from hetq.ui.canvas.overlays import OVERLAYS, Facts
from hetq.ui.canvas.pane import Pane
from hetq.ui.panels import seen
from hetq.ui.panels.inspector import group_reasons
from hetq.ui.panels.keys import KEYMAP
from hetq.ui.panels.markup import render
from hetq.ui.panels.pages import PANELS
from hetq.ui.panels.seen.against import against
from hetq.ui.session.snapshot import ERRORS
from hetq.ui.session.tab import Tab

Tables = dict[str, Mapping[str, Any]]

_MOST_PANES = 2
_NOTHING: frozenset[str] = frozenset()


def main_tables(tab: Tab) -> Tables:
    """The canvases and the controls around them."""
    now, result = tab.now, tab.result
    state = "drawn" if not result else "predicted" if result.state == "predicted" else "confirmed"
    common = {"tab": tab, "now": now, "result": result, "state": state}
    html = {
        "header": render("header", pages=seen.pages(now) or PANELS, **common),
        "dialog": render(f"dialogs/{tab.dialog.template}", **_dialog(tab)) if tab.dialog else "",
        "curtain": seen.curtain(tab) if now.model else render("curtain", now=now),
    }
    tables: Tables = {
        "html": html,
        "keys": KEYMAP,
        "app": {
            "panes": len(tab.panes),
            "state": state,
            "revision": now.revision,
            "verified": tab.verified,
        },
    }
    if not now.model:
        return tables

    found, problem = _search(tab)
    preview = tab.previews.get(tab.hovered or "")
    marks: dict[str, Set[str]] = {
        "selected": tab.selection,
        "found": found,
        "corrected": tab.corrected,
        "rejected": preview.rejected.keys() if preview else _NOTHING,
    }
    overlay, other = tab.overlay, tab.variant_result
    sides = [(result, overlay, now.linked)] * _MOST_PANES
    if tab.variant:
        facts = Facts(now.graph, other, now.colours(tab.variant), None)
        sides[1] = other, OVERLAYS[tab.overlay_name].make(facts), True
        if result and other and not found:
            marks["found"] = {move.node for move in compare(other, result).moves}
    for index in range(_MOST_PANES):
        pane = tab.panes[index] if index < len(tab.panes) else Pane("aten")
        shown, colouring, linked = sides[index]
        drawn = pane.tables(shown, colouring, marks, linked and not pane.stale)
        tables |= {f"{index}/{name}": table for name, table in drawn.items()}
        html[f"pane{index}"] = render("pane", index=index, pane=pane, stages=tab.stages, **common)

    used = set(overlay.classes.values())
    html["toolbar"] = render(
        "toolbar",
        overlays=seen.overlays(now),
        found=found,
        problem=problem,
        legend={label: c for label, c in overlay.legend.items() if label in used or overlay.ranked},
        measuring=not used and _awaited(tab),
        moved=list(tab.totals.moved),
        **common,
    )
    if now.seen:
        html["tray"] = render("seen/tray", seen=now.seen, **common)
        return tables
    if now.sketch:
        html["tray"] = render("loading", part="tray")
        return tables
    html["tray"] = render(
        "tray",
        **_standing(now.plan),
        colours=now.colours(),
        counts=tab.totals.targets,
        total=len(now.graph.ops),
        dragged=len(tab.selected_ops) if tab.dragging else 0,
        reasons=group_reasons(now.graph, preview.rejected) if preview else [],
        **common,
    )
    return tables


def dock_tables(tab: Tab) -> Tables:
    """The page's panel. It stands still during a drag, to leave the drop all the time there is."""
    if tab.dragging:
        return {}
    if not tab.drawn:
        return {"dock": {"dock": ""}}
    if tab.now.sketch and tab.page != "explorer":
        return {"dock": {"dock": render("loading", part="dock")}}
    if tab.now.seen:
        return {"dock": {"dock": seen.panel(tab)}}
    return {"dock": {"dock": against(tab) + PANELS[tab.page](tab) if tab.now.model else ""}}


def _standing(plan: Plan) -> dict[str, Any]:
    """The plan's device, and the targets that can give it no program."""
    try:
        profile, made = profile_of(plan), adapters(plan)
    except InputError as error:  # a file that the plan names has changed since it was applied
        return {"profile": None, "simulated": (), "lacking": {}, "trouble": str(error)}
    lacking = [lack for name, a in made.items() if profile for lack in lacks(profile, {name: a})]
    return {
        "profile": profile,
        "simulated": {name for name, each in made.items() if not each.kind.deployable},
        "lacking": {lack.target: lack.why for lack in lacking},
        "trouble": None,
    }


def _awaited(tab: Tab) -> bool:
    """Whether what the overlay shows is still being measured."""
    kind, now = OVERLAYS[tab.overlay_name], tab.now
    key = ERRORS if kind.needs_errors else tab.costs_key if kind.needs_costs else None
    if now.seen and not tab.current_trace:
        return False
    return key is not None and key not in {*now.answers, *now.failures} and not now.failure


def _dialog(tab: Tab) -> dict[str, Any]:
    assert tab.dialog
    return {
        "tab": tab,
        "colours": tab.now.colours(),
        "error": tab.dialog.error,
        **tab.dialog.fields,
    }


def _search(tab: Tab) -> tuple[frozenset[str], str | None]:
    try:
        return tab.found, None
    except InputError as error:
        return _NOTHING, str(error)
