"""Listening to the stock flow in a user's own process, without changing what it does."""
