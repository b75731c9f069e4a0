"""The parts of the search for a placement. `hetq.auto` drives them."""
