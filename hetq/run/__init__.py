"""Running and timing compiled programs on this host."""
