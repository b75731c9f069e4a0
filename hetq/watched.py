"""`with hetq.watch() as seen:`, for a script or a notebook."""

from __future__ import annotations

import asyncio
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp
from typing import TYPE_CHECKING, Any

from hetq.errors import InputError
from hetq.watching.session import recording

if TYPE_CHECKING:
    from hetq.project import Project
    from hetq.results.comparison import Comparison
    from hetq.results.result import Finding, Result
    from hetq.saving import Sources
    from hetq.seen.values import Phase, Seen


@contextmanager
def watch() -> Iterator[Watched]:
    """Records the stock flow that runs in the block, and changes nothing in it.

    An exception passes on, and what was seen up to it can still be read.
    """
    watched = Watched(Path(sys.argv[0]).name if sys.argv[0].endswith(".py") else "script")
    try:
        with recording(watched.folder, keep=True):
            yield watched
    finally:
        watched.ended = True


class Watched:
    """What a watched block did. With several methods, it speaks of the one that was chosen."""

    def __init__(self, name: str, seen: Seen | None = None) -> None:
        self._scratch = TemporaryDirectory(prefix="hetq-watch-", ignore_cleanup_errors=True)
        self.folder, self.ended = Path(self._scratch.name), seen is not None
        self._name, self._seen = name, seen

    @property
    def seen(self) -> Seen:
        """The first use waits for the program to be checked."""
        if not self.ended:
            raise InputError("What was seen can be read only after the with block.")
        if not self._seen:
            from hetq.seen.run import read_run
            from hetq.watching.forks import wait_for_forks

            wait_for_forks(self.folder)
            self._seen = read_run(self.folder, self._name, None)
        return self._seen

    @property
    def result(self) -> Result:
        return self.seen.result

    @property
    def findings(self) -> tuple[Finding, ...]:
        return self.seen.findings

    @property
    def stages(self) -> tuple[Phase, ...]:
        return self.seen.stages

    def choose(self, method: str) -> None:
        self._seen = self.seen.choose(method)

    def to_dict(self) -> dict[str, Any]:
        """The report."""
        return self.seen.to_dict()

    def save(self, folder: str | os.PathLike[str]) -> Sources:
        """Writes the model, its calibration samples and the run's placement as a plan."""
        from hetq.seen.continuing import save

        return save(self.seen, folder)

    def project(self) -> Project:
        """Goes on from here: the same model, samples and placement, in hetq's own flow."""
        import hetq

        sources = self.save(mkdtemp(dir=self.folder))
        return hetq.open(sources.model, sources.data, sources.plan)

    def compare(self, project: Project) -> Comparison:
        """The script's program, and then the one that the project's plan builds."""
        from hetq.seen.comparing import against

        return against(self.seen.method, project)

    def show(self, port: int | None = None, open_browser: bool = True) -> None:
        """Opens the app, until Ctrl-C. In a notebook it returns at once, and the app stays up."""
        from hetq.ui.server import serve
        from hetq.ui.session.runs import offer

        def run() -> None:
            serve(offer(self.seen), None, None, port=port, open_browser=open_browser)

        try:
            asyncio.get_running_loop()
        except RuntimeError:
            return run()
        threading.Thread(target=run, daemon=True).start()
