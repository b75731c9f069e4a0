"""Hooks into Arm's backend."""
