"""Servers and a browser for the explorer's benchmarks, all confined to loopback."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import psutil
from playwright.sync_api import Browser, Page, sync_playwright

# Model Explorer asks PyPI for its latest version when it starts.
_LOOPBACK_ONLY = """
import sys
def refuse(event, args):
    if event == "socket.getaddrinfo" and args[0] not in ("127.0.0.1", "localhost"):
        raise OSError("outside calls are blocked")
sys.addaudithook(refuse)
"""
HETQ = (
    "sys.argv[1:] = ['ui', {model!r}, '--port', '{port}', '--no-browser']; "
    "from hetq.cli import main; main()"
)


@contextmanager
def browser() -> Iterator[Browser]:
    """Chromium without a GPU, which can resolve no name. WebGL runs on the CPU."""
    flags = [
        "--disable-gpu",
        "--enable-unsafe-swiftshader",
        "--no-proxy-server",
        "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    ]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=flags)


@contextmanager
def new_page(chromium: Browser) -> Iterator[Page]:
    """With an empty cache."""
    with chromium.new_context(viewport={"width": 1920, "height": 1080}) as context:
        context.set_default_timeout(90_000)
        yield context.new_page()


@contextmanager
def server(
    code: str, model: Path, python: str = sys.executable
) -> Iterator[tuple[str, psutil.Process]]:
    """Runs `code`, with `{model}` and `{port}` filled in, and waits until it listens."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    # Otherwise one run would start from the edits that the last one saved.
    saved = tempfile.TemporaryDirectory()
    env = {key: value for key, value in os.environ.items() if not key.lower().endswith("_proxy")}
    process = subprocess.Popen(
        [python, "-c", _LOOPBACK_ONLY + code.format(model=str(model), port=port)],
        env=env | {"HETQ_DATA_DIR": saved.name},
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    )
    try:
        while not _listening(port):
            if process.poll() is not None:
                raise RuntimeError(f"This server did not start: {code}")
            time.sleep(0.02)
        yield f"http://127.0.0.1:{port}", psutil.Process(process.pid)
    finally:
        process.send_signal(signal.SIGINT)
        try:
            process.wait(15)
        except subprocess.TimeoutExpired:
            process.kill()
        saved.cleanup()


def wait_until_idle(process: psutil.Process) -> None:
    """Until a server and its children have done what they do unasked."""

    def spent() -> float:
        return sum(sum(each.cpu_times()[:2]) for each in [process, *process.children(True)])

    before = -1.0
    while (now := spent()) - before > 0.05:
        before = now
        time.sleep(2)  # Longer than hetq waits for a visitor before it imports torch.


def exported(name: str, folder: Path, arguments: Sequence[int] = ()) -> Path:
    """The `.pt2` of a factory in `models.py`, made once."""
    path = folder / ("-".join([name, *map(str, arguments)]) + ".pt2")
    if not path.exists():
        import models
        import torch

        class Logits(torch.nn.Sequential):
            """Model Explorer cannot load a program that returns a class of transformers."""

            def forward(self, image: torch.Tensor) -> torch.Tensor:
                return self[0](image).logits

        module, inputs = getattr(models, name)(*arguments)
        folder.mkdir(parents=True, exist_ok=True)
        program = torch.export.export(
            Logits(module) if hasattr(module, "config") else module, inputs
        )
        torch.export.save(program, path)
    return path


def _listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
