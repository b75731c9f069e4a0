"""Starts and stops the app."""

import atexit
import html
import secrets
import socket
import tempfile
import threading
import webbrowser
from contextlib import suppress
from pathlib import Path

from hetq.errors import InputError

_ADDRESS = "127.0.0.1"
_USUAL_PORT = 8501


def serve(
    model: str | None,
    data: str | None,
    plan: str | None,
    *,
    eval_data: str | None = None,
    port: int | None = None,
    open_browser: bool = True,
    host: str | None = None,
    metric: str | None = None,
    run_with: str | None = None,
) -> None:
    """Serves the app until Ctrl-C: on loopback, or with a token on `host`.

    Without a port, on the usual one or any free one. `metric` and `run_with` are code, so they
    come only from here.
    """
    token = secrets.token_urlsafe(24) if host else None
    with _listen(host or _ADDRESS, port) as listener, suppress(KeyboardInterrupt):
        # asyncio sets this only on sockets of its own. Without it, a reply may be held for 40 ms.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        name = socket.gethostname() if host == "0.0.0.0" else host or _ADDRESS
        url = f"http://{name}:{listener.getsockname()[1]}" + (f"/?token={token}" if token else "")
        print(f"hetq is at {url} (Ctrl-C stops it)", flush=True)
        if open_browser:
            threading.Thread(
                target=webbrowser.open, args=[_door(url) if token else url], daemon=True
            ).start()

        # The browser starts while these are imported, and the socket holds its first request.
        import uvicorn

        from hetq.saving import Sources
        from hetq.ui.server.application import standalone
        from hetq.ui.session.studio import DEMO

        app = standalone(Sources(model or DEMO, data, plan, eval_data), token, metric, run_with)
        options = uvicorn.Config(
            app,
            log_level="warning",
            access_log=False,
            proxy_headers=False,
            ws_per_message_deflate=False,
            timeout_graceful_shutdown=2,
        )
        uvicorn.Server(options).run([listener])


def _door(url: str) -> str:
    """A private file that leads to the address, as other users can read a command line."""
    handle, name = tempfile.mkstemp(".html")
    with open(handle, "w") as file:  # noqa: PTH123
        file.write(f'<meta http-equiv="refresh" content="0; url={html.escape(url)}">')
    atexit.register(Path(name).unlink, missing_ok=True)
    return Path(name).as_uri()


def _listen(host: str, port: int | None) -> socket.socket:
    try:
        return socket.create_server((host, _USUAL_PORT if port is None else port))
    except (OSError, OverflowError) as error:
        if port is None:
            return _listen(host, 0)
        raise InputError(
            f"Cannot listen on {host}, port {port}: {error}. Try another --port."
        ) from None
