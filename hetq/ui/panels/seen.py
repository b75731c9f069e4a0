"""The panels of a program that hetq did not build, and of hetq's beside a script's."""

from collections import Counter
from collections.abc import Callable, Mapping

from hetq.graph.folding import QDQ
from hetq.results.costs import total
from hetq.ui import text
from hetq.ui.canvas.overlays import OVERLAYS, OverlayKind
from hetq.ui.panels import charts, cost_charts
from hetq.ui.panels.charts import Bar
from hetq.ui.panels.markup import render
from hetq.ui.panels.pages import PANELS
from hetq.ui.session import runs
from hetq.ui.session.snapshot import Snapshot, Step, finding_key
from hetq.ui.session.tab import Tab

_AGAINST = "against"
_FIRST_FINDINGS, _MOST_ROWS = 3, 12


def pages(now: Snapshot) -> Mapping[str, Callable[[Tab], str]]:
    """Empty for a project, which has them all."""
    if not now.seen:
        return {}
    usual = {page: PANELS[page] for page in ("summary", "boundaries", "debug")}
    return {"explorer": _explorer, **usual} | ({"cost": _cost} if now.seen.method.calls else {})


def overlays(now: Snapshot) -> Mapping[str, OverlayKind]:
    if not now.seen:
        return OVERLAYS
    lacking = "host_time", "requested" if now.seen.method.calls else "device_time"
    return {n: kind for n, kind in OVERLAYS.items() if not kind.needs_errors and n not in lacking}


def panel(tab: Tab) -> str:
    return pages(tab.now).get(tab.page, _explorer)(tab)


def curtain(tab: Tab) -> str:
    """For a script that gave no graph."""
    seen = tab.now.seen
    return render("seen/curtain", seen=seen) if seen and not seen.graph.nodes else ""


def against(tab: Tab) -> str:
    """For the top of a project's first two pages, if it went on from a script."""
    now, origin = tab.now, runs.origin_of(tab.now.sources)
    wanted = tab.page == "summary" or (tab.page == "explorer" and not tab.selection)
    if not (origin and now.project and wanted):
        return ""
    from hetq.seen import comparing

    script = origin[1].method
    found = tab.studio.ask(now, _AGAINST, lambda p: comparing.against(script, p), Step.CHECKED)
    failure = now.failures.get(_AGAINST) or now.failure
    return render("seen/against", tab=tab, name=origin[1].name, found=found, failure=failure)


def _explorer(tab: Tab) -> str:
    seen = tab.now.seen
    if tab.selection or tab.focus or not seen:
        return PANELS["explorer"](tab)
    edge = seen.view("edge")
    outside = [node for node in edge.ops if node.delegate is None] if edge else []
    lowered = edge is not None and all(each.seconds is not None for each in seen.stages)
    kinds: dict[str, list[str]] = {}
    for node in outside if lowered else ():
        label = "q/dq" if node.kind in QDQ else text.op_name(node.op)
        kinds.setdefault(label, []).append(node.origin or "")
    kinds.pop("getitem", None)
    return render(
        "seen/overview",
        tab=tab,
        seen=seen,
        result=seen.result,
        colours=tab.now.colours(),
        targets=tab.totals.targets.most_common(),
        delegates=Counter(each.target for each in seen.result.delegates),
        findings=[(finding_key(each), each) for each in seen.findings[:_FIRST_FINDINGS]],
        portable=sorted(kinds.items(), key=lambda kind: -len(kind[1]))[:_MOST_ROWS],
        more=len(kinds) - _MOST_ROWS,
    )


def _cost(tab: Tab) -> str:
    costs, colours = tab.costs(), tab.now.colours()
    timed = [(span.device.seconds, span) for span in costs.spans if span.device] if costs else []
    slowest = tuple(
        Bar(
            span.nodes[0] + f" +{len(span.nodes) - 1}" * (len(span.nodes) > 1)
            if span.nodes
            else f"q/dq of {span.tensor}",
            seconds,
            text.duration(seconds),
            colours[span.target],
            span.nodes or (span.tensor or "",),
        )
        for seconds, span in sorted(timed, key=lambda each: -each[0])[:_MOST_ROWS]
    )
    targets = dict.fromkeys(span.target for _, span in timed)
    return render(
        "seen/cost",
        tab=tab,
        costs=costs,
        colours=colours,
        trace=tab.current_trace,
        failure=tab.now.failures.get(tab.costs_key),
        timeline=costs and cost_charts.timeline(costs.spans, "device", tuple(colours.items())),
        slowest=slowest and charts.ranking(slowest),
        shares={t: total((s for _, s in timed if s.target == t), "device") for t in targets},
    )
