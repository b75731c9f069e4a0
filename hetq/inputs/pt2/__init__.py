"""Reading a `.pt2` without running any of it."""
