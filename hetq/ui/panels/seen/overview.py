"""With nothing selected: the program at a glance."""

from collections import Counter

from hetq.graph.folding import QDQ
from hetq.ui import text
from hetq.ui.panels.markup import render
from hetq.ui.panels.pages import PANELS
from hetq.ui.session.snapshot import finding_key
from hetq.ui.session.tab import Tab

_FIRST_FINDINGS, _MOST_ROWS = 3, 12


def overview(tab: Tab) -> str:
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
