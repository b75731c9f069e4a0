"""Keeps other web pages from reading or driving the app, and the app from calling other hosts."""

import re
from base64 import b64encode
from hashlib import sha256
from secrets import compare_digest

from starlette.datastructures import Headers, MutableHeaders
from starlette.requests import HTTPConnection, Request
from starlette.responses import PlainTextResponse, RedirectResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from starlette.websockets import WebSocketClose

from hetq.ui.server.front_page import streamlit_page

_COOKIE = "hetq_token"
_LOOPBACK = re.compile(r"(localhost|127\.0\.0\.1|\[::1\])(:\d+)?", re.IGNORECASE)


def _policy() -> str:
    """No other host, and no inline script but those of Streamlit's own page.

    Streamlit imports a component's script from a blob, and plotly sets styles inline. Browser
    drivers that wait for `data-hetq-state` evaluate their predicates with `eval`.
    """
    page = streamlit_page().encode()
    digests = (sha256(code).digest() for code in re.findall(rb"<script>(.*?)</script>", page, re.S))
    inline = " ".join(f"'sha256-{b64encode(digest).decode()}'" for digest in digests)
    return (
        f"default-src 'self' blob: data:; script-src 'self' blob: 'unsafe-eval' {inline}; "
        "style-src 'self' 'unsafe-inline'; object-src 'none'; frame-ancestors 'none'; "
        "form-action 'none'"
    )


class SameOriginOnly:
    """Middleware for every route and socket, Streamlit's own included.

    With a `token`, any host name is served, but only to a browser that has presented it.
    """

    def __init__(self, app: ASGIApp, token: str | None = None) -> None:
        self.app = app
        self.token = token
        self.policy = _policy()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_policy(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                headers["content-security-policy"] = self.policy
                headers["x-content-type-options"] = "nosniff"
            await send(message)

        if scope["type"] == "http" and self._is_token(Request(scope).query_params.get("token")):
            # The token moves to a cookie, and out of the address bar.
            welcome = RedirectResponse("/")
            welcome.set_cookie(_COOKIE, self.token or "", httponly=True)
            await welcome(scope, receive, send)
        elif scope["type"] == "lifespan" or (self._admitted(scope) and _same_origin(scope)):
            await self.app(scope, receive, send_with_policy)
        elif scope["type"] == "websocket":
            await WebSocketClose()(scope, receive, send)
        else:
            where = "at the address that it printed" if self.token else "on localhost"
            refusal = PlainTextResponse(f"hetq answers only its own page, {where}.", 403)
            await refusal(scope, receive, send)

    def _is_token(self, given: str | None) -> bool:
        return bool(self.token and given and compare_digest(given.encode(), self.token.encode()))

    def _admitted(self, scope: Scope) -> bool:
        if self.token:
            return self._is_token(HTTPConnection(scope).cookies.get(_COOKIE))
        # Any other name that leads here is somebody else's, pointed at loopback.
        return bool(_LOOPBACK.fullmatch(Headers(scope=scope).get("host", "")))


def _same_origin(scope: Scope) -> bool:
    headers = Headers(scope=scope)
    host = headers.get("host", "")
    if "origin" in headers:
        return headers["origin"] in (f"http://{host}", f"https://{host}")
    if headers.get("sec-fetch-site", "none") in ("none", "same-origin"):
        return True
    # Another site may link to a page, but not to a download.
    return headers.get("sec-fetch-dest") == "document" and not scope["path"].startswith("/hetq/")
