from contextlib import contextmanager


@contextmanager
def shortcuts(checkpoint, enabled):
    yield
