"""The tensors that pass between regions, and their hand-offs."""

from hetq.ui.server.workbench import show

show("boundaries", overlay="actual", dock=600)
