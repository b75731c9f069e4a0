"""The findings, worst first, with their fixes."""

from hetq.ui.server.workbench import show

show("debug", overlay="actual", dock=440)
