"""A model from a file, a factory, a hub or a module."""
