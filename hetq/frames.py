"""Running code with room for its frames.

CPython keeps frames in chunks of 16 kB. It maps one when a call crosses the end of the last, and
unmaps it when that call returns. A hot loop that happens to lie at such a depth spends most of its
time in the kernel, as importing ExecuTorch often does. A huge frame gets a chunk of twice its size,
and the calls under it use the other half.
"""

from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")


def roomy(call: Callable[..., T], *args: Any) -> T:
    return call(*args)


roomy.__code__ = roomy.__code__.replace(co_stacksize=1 << 16)
