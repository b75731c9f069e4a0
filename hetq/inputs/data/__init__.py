"""Samples from files, folders and iterables."""
