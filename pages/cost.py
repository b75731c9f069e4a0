"""Where an inference's time goes, on this host and on the device."""

from hetq.ui.server.workbench import show

show("cost", overlay="host_time", dock=480)
