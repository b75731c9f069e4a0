"""An inference's time, by region and by boundary, on each clock."""

from hetq.plan.schema import Device
from hetq.results.costs import CLOCKS, total
from hetq.ui.panels import cost_charts
from hetq.ui.panels.markup import render
from hetq.ui.session.tab import Tab

_ROWS = 12


def cost(tab: Tab) -> str:
    now, costs = tab.now, tab.costs()
    colours = now.colours()
    return render(
        "panels/cost",
        tab=tab,
        costs=costs,
        failure=now.failures.get(tab.costs_key) or now.failure,
        trace=tab.current_trace,
        device=_figures(now.plan.device) | dict(tab.drafts.of("device")),
        colours=colours,
        total=total,
        timelines={
            clock: cost_charts.timeline(costs.spans, clock, tuple(colours.items()))
            for clock in CLOCKS
            if costs and total(costs.spans, clock).sources
        },
        regions=list(costs.regions.items()) if costs else [],
        boundaries=costs.heaviest_boundaries(_ROWS) if costs else [],
        rows=_ROWS,
    )


def _figures(device: Device) -> dict[str, object]:
    """By the names of the form's fields."""
    parts = device.model_dump(exclude_defaults=True)
    figures = {f"{p}:{k}": v for p in ("cpu", "transfers") for k, v in parts.get(p, {}).items()}
    free = parts.get("transfers") == {}
    return figures | {"device:cpu_times_host": device.cpu_times_host, "shared": free}
