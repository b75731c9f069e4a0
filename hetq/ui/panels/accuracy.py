"""The program against the float model, and the error of each op."""

import math
from collections.abc import Mapping

from hetq.graph.model import Graph
from hetq.results.result import NodeError
from hetq.ui import text
from hetq.ui.canvas.colours import RAMP
from hetq.ui.canvas.overlays import sqnr_class
from hetq.ui.panels import charts
from hetq.ui.panels.charts import Bar
from hetq.ui.panels.markup import render
from hetq.ui.session.snapshot import ERRORS, RECOVERIES, Step
from hetq.ui.session.tab import Tab

_WORST = 8


def accuracy(tab: Tab) -> str:
    from hetq.pipeline.recoveries import switches  # which imports torch

    graph, result = tab.now.graph, tab.result
    if not result:
        return ""
    said = None
    if asked := tab.prompt:
        said = tab.studio.ask(
            tab.now, asked, lambda p: p.generate(asked[0], chat=asked[1]), Step.CHECKED
        )
    errors = tab.errors()
    fused = _fused(graph, errors or {})
    points = tuple((n, errors[n].added_db, errors[n].so_far_db) for n in fused) if errors else ()
    lossy = [(name, db) for name, db, _ in points if db != math.inf]
    lossy.sort(key=lambda point: -math.inf if math.isnan(point[1]) else point[1])
    # A bar is as long as the noise is large beside the signal.
    worst = tuple(
        Bar(
            f"{graph.nodes[name].module} {name}".strip(),
            10 ** (-db / 20) if math.isfinite(db) else 1,
            text.decibels(db),
            RAMP[sqnr_class(db)],
            tuple(fused[name]),
        )
        for name, db in lossy[:_WORST]
    )

    chosen = (name for name, ops in fused.items() if tab.selection and tab.selection <= set(ops))
    compared = next(chosen, lossy[0][0] if lossy else None)
    pair = None
    if compared:
        pair = tab.studio.ask(
            tab.now, ("compare", compared), lambda project: project.compare(compared)
        )
    return render(
        "panels/accuracy",
        tab=tab,
        result=result,
        said=said,
        unsaid=tab.now.failures.get(asked),
        errors=errors,
        recoverable=not tab.read_only and any(switches(result)),
        recoveries=tab.now.answers.get(RECOVERIES),
        measuring=RECOVERIES in tab.now.asked,
        unmeasured=tab.now.failures.get(RECOVERIES),
        failure=tab.now.failures.get(ERRORS),
        worst=charts.ranking(worst) if worst else None,
        along=charts.sqnr_along(points) if lossy else None,
        compared=compared,
        fused=fused,
        comparing=("compare", compared) not in {*tab.now.answers, *tab.now.failures},
        comparison=charts.histogram(pair[0], None, pair[1]) if pair else None,
    )


def _fused(graph: Graph, errors: Mapping[str, NodeError]) -> dict[str, list[str]]:
    """The ops that share one error, by the first of them: a folded norm has its convolution's."""
    first: dict[str, str] = {}
    runs: dict[str, list[str]] = {}
    for node in (node for node in graph.ops if node.name in errors):
        error, maker = errors[node.name], next(iter(node.inputs), "")
        shares = errors.get(maker) == error and math.isfinite(error.added_db)
        first[node.name] = first[maker] if shares else node.name
        runs.setdefault(first[node.name], []).append(node.name)
    return runs
