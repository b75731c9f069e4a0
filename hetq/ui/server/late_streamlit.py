"""Streamlit as an ASGI app that is imported and started by the first request for it."""

import asyncio
from contextlib import AsyncExitStack
from typing import TYPE_CHECKING

from starlette.types import Receive, Scope, Send

if TYPE_CHECKING:
    import streamlit as st


class LateStreamlit(AsyncExitStack):
    """Leaving its context stops Streamlit, if that was started."""

    def __init__(self) -> None:
        super().__init__()
        self._app: st.App | None = None
        self._starting = asyncio.Lock()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with self._starting:
            if self._app is None:
                # In a thread, so that gestures are answered meanwhile.
                app = await asyncio.to_thread(_make_app)
                await self.enter_async_context(app.lifespan()(scope["app"]))
                self._app = app
        await self._app(scope, receive, send)


def _make_app() -> "st.App":
    import streamlit as st
    from streamlit.logger import set_log_level

    from hetq.ui.server.workbench import configure, navigate

    configure({"server.headless": True, "logger.level": "warning"})
    # Streamlit has put uvicorn's loggers at its own level, at which they print every request.
    set_log_level("warning")
    return st.App(navigate)
