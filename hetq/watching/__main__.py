"""Runs a script as Python would, and records it: `python -m hetq.watching FOLDER KEEP SCRIPT …`."""

import builtins
import sys
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

from hetq.frames import roomy
from hetq.upstream.watching.intercepting import without_own_frames
from hetq.watching.session import recording


def main() -> None:
    _, folder, keep, *sys.argv = sys.argv
    path = Path(sys.argv[0]).absolute()
    if not sys.flags.safe_path:
        sys.path[0] = str(path.resolve().parent)
    script, loader = ModuleType("__main__"), SourceFileLoader("__main__", str(path))
    vars(script).update(__file__=str(path), __loader__=loader, __builtins__=builtins)
    sys.modules["__hetq_main__"], sys.modules["__main__"] = sys.modules["__main__"], script
    try:
        with recording(Path(folder), keep=bool(keep), outlives_abort=True):
            exec(compile(path.read_bytes(), str(path), "exec", dont_inherit=True), vars(script))
    except BaseException:
        usual = sys.excepthook

        def tell(kind: Any, error: BaseException, _: Any) -> None:
            without_own_frames(error)
            usual(kind, error, error.__traceback__)

        sys.excepthook = tell
        raise


roomy(main)
