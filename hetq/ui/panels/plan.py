"""The plan as text, its file, its variants and its exports."""

from hetq.plan.diff import differences
from hetq.results.comparison import compare
from hetq.ui.panels.markup import render
from hetq.ui.session.tab import Tab


def plan(tab: Tab) -> str:
    now, written = tab.now, tab.now.plan.to_json()
    variant, other = tab.variant, tab.variant_result
    routes: dict[tuple[str, str], list[str]] = {}
    comparison = compare(now.result, other) if now.checked and now.result and other else None
    for move in comparison.moves if comparison else ():
        routes.setdefault((move.first, move.second), []).append(move.node)
    return render(
        "panels/plan",
        tab=tab,
        keeper=now.kept,
        written=written,
        typed=tab.drafts.of("plan").get("text"),
        error=tab.plan_error[1] if tab.plan_error and tab.plan_error[0] == now.revision else None,
        differences=differences(now.plan, variant) if variant else [],
        comparison=comparison,
        failure=now.failures.get(tab.variant_key) or now.failure,
        routes=routes,
        colours=now.colours(variant),
    )
