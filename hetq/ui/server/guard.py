"""Keeps other users and other web pages out of the app, and the app from calling other hosts."""

import re
from base64 import b64encode
from hashlib import sha256
from secrets import compare_digest, token_urlsafe

from starlette.datastructures import Headers, MutableHeaders
from starlette.requests import HTTPConnection, Request
from starlette.responses import PlainTextResponse, RedirectResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from starlette.websockets import WebSocketClose

from hetq.ui.server.front_page import streamlit_page
from hetq.ui.server.peers import is_own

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


class OwnerOnly:
    """Middleware for every route and socket, Streamlit's own included.

    With a `token`, any host name is served, but only to a browser that has presented it. Without
    one, loopback is served to the user's own programs. A token is then made for whoever cannot
    be recognised, and printed when it is first needed.
    """

    def __init__(self, app: ASGIApp, token: str | None = None) -> None:
        self.app = app
        self.token = token or token_urlsafe(24)
        self._local = token is None
        self._printed = not self._local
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
            welcome.set_cookie(_COOKIE, self.token, httponly=True)
            await welcome(scope, receive, send)
        elif scope["type"] == "lifespan" or (self._admitted(scope) and _same_origin(scope)):
            await self.app(scope, receive, send_with_policy)
        elif scope["type"] == "websocket":
            await WebSocketClose()(scope, receive, send)
        else:
            words = "hetq answers only its own page, and only its own user or the link it printed."
            refusal = PlainTextResponse(words, 403)
            await refusal(scope, receive, send)

    def _is_token(self, given: str | None) -> bool:
        return bool(given and compare_digest(given.encode(), self.token.encode()))

    def _admitted(self, scope: Scope) -> bool:
        connection = HTTPConnection(scope)
        # Any other name that leads here is somebody else's, pointed at loopback.
        if self._local and not _LOOPBACK.fullmatch(connection.headers.get("host", "")):
            return False
        if self._is_token(connection.cookies.get(_COOKIE)) or (self._local and _from_owner(scope)):
            return True
        if not self._printed:
            self._printed = True
            link = f"http://127.0.0.1:{scope['server'][1]}/?token={self.token}"
            print(
                f"Refused a connection that is not known to be yours. If it was, open {link}",
                flush=True,
            )
        return False


def _from_owner(scope: Scope) -> bool:
    # A server may take the client's address from this header, and anyone can write it.
    if "x-forwarded-for" in Headers(scope=scope) or not scope.get("client"):
        return False
    return is_own(scope["client"], scope["server"])


def _same_origin(scope: Scope) -> bool:
    headers = Headers(scope=scope)
    host = headers.get("host", "")
    if "origin" in headers:
        return headers["origin"] in (f"http://{host}", f"https://{host}")
    if headers.get("sec-fetch-site", "none") in ("none", "same-origin"):
        return True
    # Another site may link to a page, but not to a download.
    return headers.get("sec-fetch-dest") == "document" and not scope["path"].startswith("/hetq/")
