"""The findings, and what the latest change did."""

from collections.abc import Callable, Mapping

from hetq.results.costs import fallbacks
from hetq.results.result import Result
from hetq.ui.panels.markup import render
from hetq.ui.session.snapshot import BUILD, finding_key
from hetq.ui.session.tab import Tab

_MOST_FINDINGS = 200
_MEASURES: Mapping[str, Callable[[Result], str | None]] = {
    "Problems": lambda result: str(sum(each.severity != "info" for each in result.findings)),
    "Moved ops": lambda result: str(sum(node.fell_back for node in result.nodes.values())),
    "Delegates": lambda result: str(len(result.delegates)),
    "Boundaries": lambda result: str(len(result.boundaries)),
    "SQNR": lambda result: result.accuracy.headline if result.accuracy else None,
}


def debug(tab: Tab) -> str:
    result, change = tab.result, tab.now.change
    if not result:
        return ""
    before = change.before if change else None
    # In a run that hetq only watched, an op has a reason for any error too.
    fell = () if tab.now.seen else fallbacks(result, tab.now.graph)
    timed = bool(fell) and result.ok and not tab.read_only
    costs = tab.costs() if timed else None
    return render(
        "panels/debug",
        tab=tab,
        result=result,
        fallbacks=costs.fallbacks if costs else fell,
        timing=timed and not costs and not {tab.costs_key, BUILD} & tab.now.failures.keys(),
        findings=[(finding_key(each), each) for each in result.findings[:_MOST_FINDINGS]],
        effect=[(name, of(before), of(result)) for name, of in _MEASURES.items() if before],
    )
