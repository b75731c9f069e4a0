"""How close the program is to the float model, and where the difference arises."""

from hetq.ui.server.workbench import show

show("accuracy", overlay="added", dock=460)
