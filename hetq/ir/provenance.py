"""Where in the user's model an op was traced: in which modules, and on which line."""

import re
from functools import lru_cache
from pathlib import PureWindowsPath
from typing import Any

from hetq.graph.model import ModuleCall

_FRAME = re.compile(r'File "([^"]+)", line (\d+)')
_LIBRARY = re.compile(r"(^|[\\/])torch[\\/](nn|fx|_\w+|export|utils|functional)|^<")


@lru_cache(maxsize=4096)
def scope_of(stack: tuple[tuple[str, tuple[str, Any]], ...]) -> tuple[ModuleCall, ...]:
    """From the items of `nn_module_stack`."""
    calls = []
    for key, (path, kind) in stack:
        path = path.removeprefix("L['self']").lstrip(".")
        if path and "_empty_nn_module_stack" not in path:
            count = key.rpartition("@")[2]
            name = getattr(kind, "__name__", str(kind)).rpartition(".")[2]
            calls.append(ModuleCall(path, name, int(count) if count.isdigit() else 0))
    return tuple(calls)


@lru_cache(maxsize=4096)
def source_of(trace: str) -> str | None:
    """The innermost frame that is not torch's own, or else the innermost."""
    frames = _FRAME.findall(trace)
    frames = [frame for frame in frames if not _LIBRARY.search(frame[0])] or frames
    return f"{PureWindowsPath(frames[-1][0]).name}:{frames[-1][1]}" if frames else None
