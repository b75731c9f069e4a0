"""The plan as text, its variants and its exports."""

from hetq.ui.server.workbench import show

show("plan", overlay="actual", dock=500)
