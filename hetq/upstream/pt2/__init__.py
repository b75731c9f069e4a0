"""The inside of a `.pt2`, which torch does not document."""
