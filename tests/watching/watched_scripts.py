"""Runs the scripts beside this file, as a user would."""

import runpy
import sys
from contextlib import chdir, suppress
from pathlib import Path
from unittest.mock import patch

import hetq

SCRIPTS = Path(__file__).with_name("scripts")
HETQ = str(Path(sys.executable).with_name("hetq"))


def line(script, mark):
    """Such as `nets.py:18`, for the line that ends with that comment."""
    lines = (SCRIPTS / script).read_text().splitlines()
    [number] = [n for n, text in enumerate(lines, 1) if text.endswith(f"# {mark}")]
    return f"{script}:{number}"


def run(script, folder, *arguments):
    """In this process, which has imported torch already. Gives the bytes that the script wrote."""
    folder.mkdir(exist_ok=True)
    sys.modules.pop("nets", None)  # it seeds the weights
    with (
        chdir(folder),
        patch.object(sys, "argv", [script, *arguments]),
        patch.object(sys, "path", [str(SCRIPTS), *sys.path]),
        suppress(SystemExit),
    ):
        runpy.run_path(str(SCRIPTS / script))
    return (folder / "model.pte").read_bytes()


def watched(script, folder, *arguments):
    with hetq.watch() as seen:
        written = run(script, folder, *arguments)
    assert [each.detail for each in seen.findings if each.kind == "hetq-fault"] == []
    return seen, written


def of_kind(seen, kind):
    return [finding for finding in seen.findings if finding.kind == kind]
