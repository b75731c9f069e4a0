"""The parts of the search for a placement. `driver.py` drives them, for `Project.auto`."""
