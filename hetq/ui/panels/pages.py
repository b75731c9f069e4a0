"""The panel beside the canvas, for each page."""

from collections.abc import Callable, Mapping

from hetq.ui.panels.accuracy import accuracy
from hetq.ui.panels.auto import auto
from hetq.ui.panels.boundaries import boundaries
from hetq.ui.panels.cost import cost
from hetq.ui.panels.debug import debug
from hetq.ui.panels.inspector import inspector
from hetq.ui.panels.plan import plan
from hetq.ui.panels.summary import summary
from hetq.ui.session.tab import Tab

PANELS: Mapping[str, Callable[[Tab], str]] = {
    "explorer": inspector,
    "summary": summary,
    "boundaries": boundaries,
    "debug": debug,
    "accuracy": accuracy,
    "cost": cost,
    "auto": auto,
    "plan": plan,
}
