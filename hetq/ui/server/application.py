"""The web application: hetq's own routes, with Streamlit behind them."""

import argparse
import gc
import sys
import threading
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from starlette.applications import Starlette
from starlette.middleware import Middleware

from hetq.saving import UPLOADS, Sources
from hetq.ui.panels.markup import compile_first_screen
from hetq.ui.server.guard import OwnerOnly
from hetq.ui.server.late_streamlit import LateStreamlit
from hetq.ui.server.routes import routes
from hetq.ui.session.studio import DEMO, Studio


def standalone(
    sources: Sources, token: str | None, metric: str | None = None, run_with: str | None = None
) -> Starlette:
    """For `hetq ui`. The first picture needs nothing of Streamlit, so that starts after it."""
    parts, streamlit = app_parts(sources, token, metric, run_with), LateStreamlit()
    opened = parts.pop("lifespan")

    @asynccontextmanager
    async def lifespan(app: Starlette) -> AsyncIterator[None]:
        async with opened(app), streamlit:
            yield

    app = Starlette(lifespan=lifespan, **parts)
    app.mount("", streamlit)
    return app


def app_parts(
    sources: Sources,
    token: str | None = None,
    metric: str | None = None,
    run_with: str | None = None,
) -> dict[str, Any]:
    """For `st.App` or `Starlette`. All tabs share one studio, so a reload loses nothing."""
    # A gesture passes between threads several times, and waits this long for the GIL each time.
    sys.setswitchinterval(0.001)
    # A prediction makes several objects for each op, and would pause for the collector many times.
    gc.set_threshold(100_000)
    studio = Studio(sources, metric, run_with)
    uploads = TemporaryDirectory(prefix=UPLOADS)

    @asynccontextmanager
    async def lifespan(_: object) -> AsyncIterator[None]:
        with uploads:
            studio.open(sources)
            threading.Thread(target=compile_first_screen, daemon=True).start()
            try:
                yield
            finally:
                studio.close()

    return {
        "lifespan": lifespan,
        "routes": routes(studio, Path(uploads.name)),
        "middleware": [Middleware(OwnerOnly, token=token)],
    }


def parse_sources(arguments: Sequence[str]) -> Sources:
    parser = argparse.ArgumentParser(prog="streamlit run app.py --")
    parser.add_argument("model", nargs="?", default=DEMO)
    for option in ("--data", "--plan", "--eval-data"):
        parser.add_argument(option)
    return Sources(**vars(parser.parse_args(arguments)))
