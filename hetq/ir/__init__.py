"""Programs as plain values, which can be cut, spliced, cached and sent to a worker.

An FX graph is none of these: it is mutable, and tied to one process's fake tensors.
"""
