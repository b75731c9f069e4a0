"""A read-only report in one HTML file: the app's canvas and panels, with every answer built in."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from importlib.resources import files
from typing import TYPE_CHECKING, Any

from markupsafe import Markup

from hetq.errors import HetqError
from hetq.graph.outline import Outline
from hetq.resources import resource
from hetq.results.result import Result
from hetq.saving import Sources
from hetq.ui.canvas.overlays import OVERLAYS, Facts
from hetq.ui.canvas.paint import Painter
from hetq.ui.canvas.scene import describe
from hetq.ui.canvas.views import View, aten_view
from hetq.ui.panels.markup import render
from hetq.ui.panels.pages import PANELS
from hetq.ui.session.snapshot import ERRORS, Snapshot, Step
from hetq.ui.session.studio import Studio
from hetq.ui.session.tab import Tab

if TYPE_CHECKING:
    from hetq.project import Project

_ROOM = (1000.0, 760.0)
_PAGES = {"explorer": 312, "summary": 580, "boundaries": 600, "debug": 440, "accuracy": 460}
"""With the width of each one's panel."""
_SCRIPTS = ("store", "scene", "pens", "draw", "viewport", "pointer", "regions", "report")
_MODULE_SYNTAX = re.compile(r"^(import .*\n|export )", re.MULTILINE)
_FOLDERS = re.compile(r"""(?<![\w.<)\]])(?:[A-Za-z]:[\\/]|~?/)(?:[^/\\\n'"<>:,]+[/\\])+""")


def offline_report(project: "Project", result: Result, colours: Mapping[str, int] = {}) -> str:
    """`result` is that of `project.verify`. `colours` has each target's place in the palette."""
    result = _without_paths(result)
    errors = {}
    with suppress(HetqError):  # a plan that fails is just what a bug report is about
        errors = project.node_errors()
    studio = Studio(sources := Sources(project.name))
    studio.now = Snapshot(
        sources,
        project,
        version=project.timeline.present,
        numbers=colours,
        step=Step.CHECKED,
        result=result,
        answers={ERRORS: errors},
    )
    tab = Tab(studio)
    tab.drawn = tab.read_only = True

    pane, view = tab.panes[0], aten_view(project.graph)
    pane.room = _ROOM
    pane.load(view)
    assert pane.outline
    overlays = {
        name: kind.make(Facts(project.graph, result, studio.now.colours(), errors))
        for name, kind in OVERLAYS.items()
        if not kind.needs_costs
    }
    items = [item for item in view.tree.items.values() if item.id]
    painters = {name: Painter(view, result, overlay, True) for name, overlay in overlays.items()}
    panels = {page: PANELS[page](tab) for page in _PAGES}
    inspectors = {}
    for name in project.graph.nodes:
        tab.selection = frozenset([name])
        inspectors[name] = PANELS["explorer"](tab)
    content = {
        "overview": _frames(view, pane.outline),
        "levels": list(_levels(view, pane.outline)),
        "paint": {n: {item.id: p.paint(item) for item in items} for n, p in painters.items()},
        "spans": {item.id: (item.start, item.end) for item in items},
        "origins": view.origins,
        "delegates": [delegate.nodes for delegate in result.delegates],
        "findings": {key: finding.nodes for key, finding in studio.now.findings.items()},
        "panels": panels,
        "widths": _PAGES,
        "inspectors": inspectors,
    }
    return render(
        "report",
        name=project.name,
        result=result,
        pages=_PAGES,
        overlays=[(name, OVERLAYS[name].title, each) for name, each in overlays.items()],
        content=content,
        icon_svg=Markup(_asset("icon.svg")),
        style=Markup(
            "".join(_asset(f"css/{name}.css") for name in ("base", "workbench", "panels"))
        ),
        plotly=Markup((files("plotly") / "package_data" / "plotly.min.js").read_text("utf-8")),
        script=Markup("".join(_MODULE_SYNTAX.sub("", _asset(f"js/{n}.js")) for n in _SCRIPTS)),
    )


def _levels(view: View, outline: Outline) -> Iterator[dict[str, Any]]:
    """The graph opened to each depth. Layout is Python's, so a file cannot open any mix."""
    groups, level = set[str](), [view.tree.root]
    while level:
        groups.update(group.id for group in level if group.id)
        outline.show(groups, _ROOM)
        yield _frames(view, outline)
        level = [child for group in level for child in group.children if child.children]


def _frames(view: View, outline: Outline) -> dict[str, Any]:
    return {frame.group.id: describe(view, frame) for frame in outline.frames()}


def _without_paths(result: Result) -> Result:
    """A backend's own words may name files on this machine."""

    def bare(words: Any) -> Any:
        return words and _FOLDERS.sub("", words)

    return replace(
        result,
        nodes={
            name: replace(node, reason=bare(node.reason)) for name, node in result.nodes.items()
        },
        findings=tuple(
            replace(f, message=bare(f.message), detail=bare(f.detail), fixes=(), reproducible=False)
            for f in result.findings
        ),
    )


def _asset(name: str) -> str:
    return resource(f"assets/{name}").read_text("utf-8")
