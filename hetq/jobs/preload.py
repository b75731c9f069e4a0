"""Getting a process ready to lower."""

import logging
import warnings
from collections.abc import Callable
from functools import cache
from importlib import import_module
from typing import Any


@cache
def load_stack() -> Callable[[], None]:
    """Imports what jobs need, which lies above this layer. Gives what to call after each job."""
    warnings.simplefilter("ignore")
    logging.getLogger("torch").setLevel(logging.ERROR)
    with import_module("hetq.upstream.shortcuts.importing").quickly():
        import_module("executorch.exir")
    for module in ("hetq.compile.lower", "hetq.link.emit"):
        import_module(module)
    import_module("hetq.upstream.shortcuts").fitting()
    import_module("hetq.upstream.etdump").use_one_thread()
    forget_graphs = import_module("hetq.upstream.leaks").forget_graphs
    mkldnn: Any = import_module("torch").backends.mkldnn
    enabled = mkldnn.enabled

    def tidy() -> None:
        # An SDK may turn it off for the process, which changes the last digits of later jobs.
        mkldnn.enabled = enabled
        forget_graphs()

    return tidy
