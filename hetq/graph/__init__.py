"""The graph as people see it. Nothing in this package imports torch."""
