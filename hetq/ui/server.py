"""Starts and stops the app."""

import argparse
import gc
import secrets
import socket
import sys
import threading
import webbrowser
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import streamlit as st
import uvicorn
from starlette.middleware import Middleware
from streamlit import config

from hetq.errors import InputError
from hetq.saving import UPLOADS, Sources
from hetq.ui.guard import SameOriginOnly
from hetq.ui.routes import routes
from hetq.ui.studio import DEMO, Studio
from hetq.ui.workbench import navigate

_ADDRESS = "127.0.0.1"
_USUAL_PORT = 8501
_STREAMLIT_OPTIONS = {
    "browser.gatherUsageStats": False,
    "client.toolbarMode": "minimal",
    "server.enableAgentApi": False,
    "server.fileWatcherType": "none",
}


def serve(
    model: str | None,
    data: str | None,
    plan: str | None,
    *,
    eval_data: str | None = None,
    port: int | None = None,
    open_browser: bool = True,
    host: str | None = None,
) -> None:
    """Serves the app until Ctrl-C: on loopback, or with a token on `host`.

    Without a port, on the usual one or any free one.
    """
    token = secrets.token_urlsafe(24) if host else None
    with _listen(host or _ADDRESS, port) as listener:
        name = socket.gethostname() if host == "0.0.0.0" else host or _ADDRESS
        url = f"http://{name}:{listener.getsockname()[1]}" + (f"/?token={token}" if token else "")
        config.set_option("server.headless", True)
        app = st.App(navigate, **app_parts(Sources(model or DEMO, data, plan, eval_data), token))
        print(f"hetq is at {url} (Ctrl-C stops it)", flush=True)
        if open_browser:
            threading.Thread(target=webbrowser.open, args=[url], daemon=True).start()
        options = uvicorn.Config(
            app, log_level="warning", ws_per_message_deflate=False, timeout_graceful_shutdown=2
        )
        with suppress(KeyboardInterrupt):
            uvicorn.Server(options).run([listener])


def app_parts(sources: Sources, token: str | None = None) -> dict[str, Any]:
    """The arguments of `st.App`. All tabs share one studio, so a reload loses nothing."""
    for option, value in _STREAMLIT_OPTIONS.items():
        config.set_option(option, value)
    # A gesture passes between threads several times, and waits this long for the GIL each time.
    sys.setswitchinterval(0.001)
    # A prediction makes several objects for each op, and would pause for the collector many times.
    gc.set_threshold(100_000)
    studio = Studio(sources)
    uploads = TemporaryDirectory(prefix=UPLOADS)

    @asynccontextmanager
    async def lifespan(_: st.App) -> AsyncIterator[None]:
        with uploads:
            studio.open(sources)
            try:
                yield
            finally:
                studio.close()

    return {
        "lifespan": lifespan,
        "routes": routes(studio, Path(uploads.name)),
        "middleware": [Middleware(SameOriginOnly, token=token)],
    }


def parse_sources(arguments: Sequence[str]) -> Sources:
    parser = argparse.ArgumentParser(prog="streamlit run app.py --")
    parser.add_argument("model", nargs="?", default=DEMO)
    for option in ("--data", "--plan", "--eval-data"):
        parser.add_argument(option)
    return Sources(**vars(parser.parse_args(arguments)))


def _listen(host: str, port: int | None) -> socket.socket:
    try:
        return socket.create_server((host, _USUAL_PORT if port is None else port))
    except (OSError, OverflowError) as error:
        if port is None:
            return _listen(host, 0)
        raise InputError(
            f"Cannot listen on {host}, port {port}: {error}. Try another --port."
        ) from None
