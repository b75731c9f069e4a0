"""Patches that make upstream's lowering faster, and leave its output as it is.

Each holds only within `shortcuts`. A test compares the bytes with and without.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from hetq.upstream.shortcuts import codegen, decomposing, growth, idle_work, retracing


@contextmanager
def shortcuts(checkpoint: Callable[[], None], enabled: bool = True) -> Iterator[None]:
    """`checkpoint` is called before each retrace, where raising is safe."""
    with ExitStack() as stack:
        if enabled:
            patches = (*codegen.patches(), *decomposing.patches(), *idle_work.patches())
            for patch in (*patches, *growth.patches(), *retracing.patches(checkpoint)):
                stack.enter_context(patch)
        yield
