"""The search for the cheapest plan that meets a floor, and each block's sensitivity."""

from hetq.ui.server.workbench import show

show("auto", overlay="actual", dock=480)
