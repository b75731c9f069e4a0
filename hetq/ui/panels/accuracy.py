"""The program against the float model, and the error of each op."""

import math

from hetq.ui import text
from hetq.ui.canvas.overlays import RAMP, sqnr_class
from hetq.ui.panels import charts
from hetq.ui.panels.charts import Bar
from hetq.ui.panels.markup import render
from hetq.ui.session.studio import ERRORS
from hetq.ui.session.tab import Tab

_WORST = 8


def accuracy(tab: Tab) -> str:
    graph, result = tab.now.opened.graph, tab.result
    if not result:
        return ""
    errors = tab.errors()
    points = tuple(
        (node.name, errors[node.name].added_db, errors[node.name].so_far_db)
        for node in graph.ops
        if errors and node.name in errors
    )
    lossy = [(name, db) for name, db, _ in points if db != math.inf]
    lossy.sort(key=lambda point: -math.inf if math.isnan(point[1]) else point[1])
    # A bar is as long as the noise is large beside the signal.
    worst = tuple(
        Bar(
            f"{graph.nodes[name].module} {name}".strip(),
            10 ** (-db / 20) if math.isfinite(db) else 1,
            text.decibels(db),
            RAMP[sqnr_class(db)],
            (name,),
        )
        for name, db in lossy[:_WORST]
    )

    chosen = next(iter(tab.selection)) if len(tab.selection) == 1 else None
    compared = chosen if errors and chosen in errors else lossy[0][0] if lossy else None
    pair = None
    if compared:
        pair = tab.studio.ask(("compare", compared), lambda project: project.compare(compared))
    return render(
        "panels/accuracy",
        tab=tab,
        result=result,
        errors=errors,
        failure=tab.now.failures.get(ERRORS),
        worst=charts.ranking(worst) if worst else None,
        along=charts.sqnr_along(points) if lossy else None,
        compared=compared,
        comparing=("compare", compared) not in {*tab.now.answers, *tab.now.failures},
        comparison=charts.histogram(pair[0], None, pair[1]) if pair else None,
    )
