"""Each target's share, the delegates, the boundary traffic and a table of the ops."""

from hetq.ui.server.workbench import show

show("summary", overlay="actual", dock=580)
