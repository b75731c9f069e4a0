"""Whether a linked program does what the float model does."""
