"""`hetq watch`."""

from __future__ import annotations

import os
import shlex
import signal
import sys
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Annotated

import typer

from hetq.cli import show, show_seen
from hetq.cli.commands import app, write_report
from hetq.errors import InputError
from hetq.files import check_outputs

if TYPE_CHECKING:
    from hetq.seen.values import Seen


@app.command(context_settings={"allow_interspersed_args": False})
def watch(
    script: Annotated[str, typer.Argument(help="Your script.", metavar="SCRIPT.py")],
    arguments: Annotated[
        list[str] | None, typer.Argument(help="Its own arguments.", metavar="[ARGS]...")
    ] = None,
    report: Annotated[
        Path | None, typer.Option(help="Write the report here, as JSON, and do not open the app.")
    ] = None,
    save: Annotated[
        Path | None,
        typer.Option(help="Write its model, samples and plan to this new folder, and exit."),
    ] = None,
    compare: Annotated[
        bool, typer.Option("--compare", help="Build it with hetq too, compare the two, and exit.")
    ] = False,
    port: Annotated[
        int | None, typer.Option(min=1, max=65535, help="The port to serve on.")
    ] = None,
    browser: Annotated[bool, typer.Option(help="Open the app in a browser.")] = True,
) -> None:
    """Run your own ExecuTorch script unchanged, and explain what it did. Exits as it does."""
    from hetq.watching.launching import run_script

    arguments = arguments or []
    check_outputs([report], [Path(script), *map(Path, filter(os.path.isfile, arguments))])
    if save and save.exists() and (not save.is_dir() or any(save.iterdir())):
        raise InputError(f"{save} is not an empty folder. Save to a new one.")
    with TemporaryDirectory(prefix="hetq-watch-", ignore_cleanup_errors=True) as folder:
        keep = bool(save or compare or not report)
        seen = run_script(script, arguments, Path(folder), keep=keep)
        write_report(report, seen.to_dict)
        # Where the script's output is kept or compared, none of hetq's is added unasked.
        if sys.stdout.isatty() or compare:
            show_seen.summary(seen)
        if save or compare:
            _go_on(seen, save or Path(folder, "saved"), bool(save), compare)
        elif not report:
            from hetq.ui.server import serve
            from hetq.ui.session.runs import offer

            serve(offer(seen), None, None, port=port, open_browser=browser)
    if (status := seen.status or 0) < 0:
        with suppress(OSError):
            signal.signal(-status, signal.SIG_DFL)
        sys.stdout.flush()
        signal.raise_signal(-status)
    raise typer.Exit(status)


def _go_on(seen: Seen, folder: Path, tell: bool, compare: bool) -> None:
    import hetq
    from hetq.seen import comparing, continuing

    sources = continuing.save(seen, folder)
    if tell:
        words = "hetq", sources.model, "--data", sources.data or "", "--plan", sources.plan or ""
        show.out.print(f"Go on with: {shlex.join(words)}", soft_wrap=True)
    if compare:
        with (
            show.status("Building"),
            hetq.open(sources.model, sources.data, sources.plan) as project,
        ):
            found = comparing.against(seen.method, project)
        show.comparison(found, "the script's program", "hetq's")
