"""Where the time goes, by an ETDump."""

from hetq.results.costs import total
from hetq.ui import text
from hetq.ui.panels import charts, cost_charts
from hetq.ui.panels.charts import Bar
from hetq.ui.panels.markup import render
from hetq.ui.session.tab import Tab

_MOST_ROWS = 12


def cost(tab: Tab) -> str:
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
