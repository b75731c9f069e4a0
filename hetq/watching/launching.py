"""Running a script in a process of its own, so that an abort loses nothing."""

import signal
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from hetq.errors import InputError
from hetq.inputs.archives import require_path
from hetq.seen.values import Seen
from hetq.watching.forks import wait_for_forks


def run_script(script: str, arguments: Sequence[str], folder: Path, *, keep: bool) -> Seen:
    """The script has this process's terminal, and Ctrl-C is for it alone."""
    require_path(path := Path(script))
    if not path.is_file():
        raise InputError(f"{script} is not a Python script.")
    command = [
        sys.executable,
        "-m",
        "hetq.watching",
        str(folder),
        "keep" * keep,
        script,
        *arguments,
    ]
    with subprocess.Popen(command) as process:
        usual = signal.signal(signal.SIGINT, signal.SIG_IGN)
        try:
            from hetq.seen.run import read_run  # while the script imports its own

            status = process.wait()
        finally:
            signal.signal(signal.SIGINT, usual)
            process.terminate()
    wait_for_forks(folder, status)
    return read_run(folder, path.name, status)
