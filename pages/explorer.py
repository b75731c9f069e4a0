"""The graph, with an inspector for what is selected."""

from hetq.ui.server.workbench import show

show("explorer", overlay="actual", dock=312)
