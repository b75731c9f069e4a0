"""The app's own routes: the socket of each tab, uploads, downloads and scripts."""

import asyncio
import json
import re
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from importlib.resources import files
from pathlib import Path
from tempfile import mkdtemp

from starlette.requests import ClientDisconnect, Request
from starlette.responses import (
    FileResponse,
    HTMLResponse,
    JSONResponse,
    PlainTextResponse,
    Response,
)
from starlette.routing import BaseRoute, Route, WebSocketRoute
from starlette.websockets import WebSocket, WebSocketDisconnect

from hetq.errors import HetqError, InputError
from hetq.export.tables import placement_csv, qparams_csv
from hetq.export.text import zipped
from hetq.inputs.limits import MAX_UNPACKED_BYTES, MIB
from hetq.plan.files import MAX_BYTES
from hetq.resources import resource
from hetq.results.result import Result
from hetq.ui.offline import offline_report
from hetq.ui.server.conversation import Conversation
from hetq.ui.server.front_page import front_page
from hetq.ui.session.snapshot import Snapshot
from hetq.ui.session.studio import Studio
from hetq.ui.session.tab import Bookmark

_ASSETS = {"js/*.js": "text/javascript", "css/*.css": "text/css", "icon.svg": "image/svg+xml"}


def routes(studio: Studio, uploads: Path) -> list[BaseRoute]:
    @lru_cache(maxsize=32)
    def bookmarks(tab: str) -> dict[str, Bookmark]:
        """A browser's tab keeps its name when it is reloaded."""
        return {}

    async def socket(websocket: WebSocket) -> None:
        await websocket.accept()
        loop = asyncio.get_running_loop()

        def send(text: str) -> None:
            with suppress(WebSocketDisconnect, RuntimeError):
                asyncio.run_coroutine_threadsafe(websocket.send_text(text), loop).result()

        name = websocket.query_params.get("tab")
        with Conversation(studio, send, bookmarks(name) if name else {}) as conversation:
            async for text in websocket.iter_text():
                conversation.hear(text)

    async def upload(request: Request) -> Response:
        """Streams to disk, up to the limit of a file of that kind."""
        name = _file_name(request.query_params.get("name", ""))
        limit = MAX_BYTES if request.query_params.get("role") == "plan" else MAX_UNPACKED_BYTES
        too_large = PlainTextResponse(f"{name} is over the limit of {limit // MIB:,} MiB.", 413)
        if int(request.headers.get("content-length", 0)) > limit:
            return too_large
        path = Path(mkdtemp(dir=uploads)) / name
        try:
            with path.open("wb") as file:
                async for chunk in request.stream():
                    if file.tell() + len(chunk) > limit:
                        path.unlink()
                        return too_large
                    file.write(chunk)
        except (OSError, ClientDisconnect) as error:
            path.unlink(missing_ok=True)
            return PlainTextResponse(f"Cannot store {name}: {error}", 507)
        return JSONResponse({"path": str(path)})

    def download(request: Request) -> Response:
        suffix = request.path_params["suffix"]
        if suffix not in _DOWNLOADS:
            return PlainTextResponse("No such download.", 404)
        now = studio.past_sketch()
        try:
            content = _DOWNLOADS[suffix](now, request.query_params.get("finding", ""))
        except HetqError as error:
            return PlainTextResponse(str(error), 409)
        headers = {
            "content-disposition": f'attachment; filename="{_stem(now)}.{suffix}"',
            "cache-control": "no-store",
        }
        return Response(content, media_type="application/octet-stream", headers=headers)

    async def front(_: Request) -> Response:
        return HTMLResponse(front_page(), headers={"cache-control": "no-cache"})

    def plotly(_: Request) -> Response:
        return FileResponse(str(files("plotly") / "package_data" / "plotly.min.js"))

    return [
        Route("/", front),
        WebSocketRoute("/hetq/socket", socket),
        Route("/hetq/upload", upload, methods=["POST"]),
        Route("/hetq/download/{suffix}", download),
        Route("/hetq/plotly.js", plotly),
        *(
            _asset(path, media_type)
            for pattern, media_type in _ASSETS.items()
            for path in resource("assets").glob(pattern)
        ),
    ]


def _asset(path: Path, media_type: str) -> Route:
    """Read in the event loop. `StaticFiles` would wait for the GIL at each hop to a thread."""

    async def serve(_: Request) -> Response:
        # After an upgrade, cached scripts would talk to a new server.
        return Response(path.read_bytes(), 200, {"cache-control": "no-cache"}, media_type)

    return Route(f"/hetq/assets/{path.relative_to(resource('assets')).as_posix()}", serve)


def _checked(now: Snapshot) -> Result:
    """Every download describes the program as it was linked and run, so it waits for that."""
    return now.result if now.checked and now.result else now.opened.verify()


def _program(now: Snapshot, _: str) -> bytes:
    if not (result := _checked(now)).pte:
        raise InputError(f"The plan gives no program. {result.obstacle.message}")
    return result.pte


_DOWNLOADS: dict[str, Callable[[Snapshot, str], bytes | str]] = {
    "pte": _program,
    "ptd": lambda now, _: _checked(now).ptd or b"",
    "plan.json": lambda now, _: now.opened.plan.to_json(),
    "report.json": lambda now, _: json.dumps((now.seen or _checked(now)).to_dict(), indent=2),
    "script.zip": lambda now, _: zipped(now.opened.export("script", "build")),
    "firmware.zip": lambda now, _: zipped(now.opened.export("firmware")),
    "html": lambda now, _: offline_report(now.opened, _checked(now), now.numbers),
    "placement.csv": lambda now, _: placement_csv(_checked(now)),
    "qparams.csv": lambda now, _: qparams_csv(_checked(now)),
    "etrecord": lambda now, _: now.opened.export("etrecord")["model.etrecord"],
    "reproducer.zip": lambda now, key: now.opened.reproducer(now.finding(key)),
}


def _file_name(name: str) -> str:
    return re.sub(r"[^\w.-]+", "_", name, flags=re.ASCII).strip("._")[-120:] or "model"


def _stem(now: Snapshot) -> str:
    return _file_name((now.seen or now.opened).name).removesuffix(".pt2")
