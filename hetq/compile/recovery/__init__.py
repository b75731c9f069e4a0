"""Winning back accuracy in place: the same target, kernels and size. This runs in a worker."""
