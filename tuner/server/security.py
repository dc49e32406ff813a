"""The checks that every request must pass before it reaches a route."""

import asyncio
import base64
import hmac
import re
from collections.abc import Collection

from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tuner.server import protocol
from tuner.server.protocol import Refused

_LOOPBACK = ("localhost", "127.0.0.1", "::1")
# The paths that another site may link to. They change nothing, and run neither a template nor an export.
_LINKABLE = re.compile(r"/|/docs|/openapi\.json|/(queue|v1/jobs)(/\d+)?")


class RequestGuard:
    """ASGI middleware that refuses an unknown host, another origin, a wrong token, and a large or non-JSON body."""

    def __init__(self, app: ASGIApp, token: str | None, hosts: Collection[str]) -> None:
        self._app, self._token = app, token
        self._hosts = {name.lower().strip("[]") for name in (*_LOOPBACK, *hosts)}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        try:
            self._check_host(headers, scope)
            _check_origin(headers, scope)
            self._check_token(headers)
            unread = [await _read_body(headers, receive)]
        except Refused as refusal:
            # The Basic challenge makes a browser prompt for the token.
            challenge = {"WWW-Authenticate": 'Basic realm="tuner"'} if refusal.status == 401 else None
            return await JSONResponse({"error": str(refusal)}, refusal.status, challenge)(scope, receive, send)

        if unread[0]["type"] == "http.disconnect":
            return
        started = False

        async def replay_body() -> Message:
            return unread.pop() if unread else await receive()

        async def send_and_record(message: Message) -> None:
            nonlocal started
            await send(message)
            started = True

        try:
            await self._app(scope, replay_body, send_and_record)
        except asyncio.CancelledError:
            # uvicorn cancels a request that outlasts its shutdown, and would log a traceback.
            if not started:
                await JSONResponse({"error": "the server is stopping: try again"}, 503)(scope, receive, send)

    def _check_host(self, headers: Headers, scope: Scope) -> None:
        """Refuses an unknown Host header. That stops DNS rebinding, where a web page points its name at this server."""
        host = headers.get("host", "")
        found = re.fullmatch(r"(?:\[([^]]+)\]|([^:]+))(?::\d+)?", host.lower())
        own_address = (scope.get("server") or [None])[0]
        if not found or (found[1] or found[2]) not in {*self._hosts, own_address}:
            raise Refused(403, f"this server does not answer to {host!r}: use its address, or give it --allow-host")

    def _check_token(self, headers: Headers) -> None:
        if self._token and not hmac.compare_digest(_request_token(headers), self._token.encode()):
            raise Refused(
                401, "the token is missing or wrong: set $TUNER_TOKEN, or in a browser give it as the password"
            )


def _check_origin(headers: Headers, scope: Scope) -> None:
    """Refuses a request that a browser sent on behalf of another site, unless it follows a link to a page."""
    own = [f"{scheme}://{headers['host'].lower()}" for scheme in ("http", "https")]
    linkable = scope["method"] == "GET" and _LINKABLE.fullmatch(scope["path"])
    if headers.get("origin", own[0]).lower() not in own:
        allowed = False
    elif "sec-fetch-site" in headers:
        # A frame has another destination, and a prefetch has a purpose.
        followed_link = headers.get("sec-fetch-dest") == "document" and "sec-purpose" not in headers
        allowed = headers["sec-fetch-site"] in ("none", "same-origin") or bool(linkable and followed_link)
    else:
        # Over plain HTTP, browsers send Sec-Fetch headers only to loopback. Elsewhere the referrer is all there is.
        referrer = headers.get("referer", own[0]).lower()
        allowed = bool(linkable) or any(f"{referrer}/".startswith(f"{each}/") for each in own)
    if not allowed:
        raise Refused(403, "another site may only link to this server's pages: open /queue, and use its buttons")


def _request_token(headers: Headers) -> bytes:
    """Returns the token from a Bearer header, or the password from a Basic one."""
    scheme, _, value = headers.get("authorization", "").partition(" ")
    if scheme.lower() == "basic":
        try:
            return base64.b64decode(value).partition(b":")[2]
        except ValueError:
            return b""
    return value.strip().encode() if scheme.lower() == "bearer" else b""


async def _read_body(headers: Headers, receive: Receive) -> Message:
    """Reads the whole body, checking its size as it arrives, since a chunked body declares no length."""
    declared = headers.get("content-length", "")
    protocol.check_body_size(int(declared) if declared.isdecimal() else 0)
    body, more = bytearray(), True
    while more:
        message = await receive()
        if message["type"] != "http.request":
            return message
        body += message.get("body", b"")
        protocol.check_body_size(len(body))
        more = message.get("more_body", False)
    # A form on another site can send other content types without a CORS preflight.
    if body and headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
        raise Refused(415, "the body must be JSON: send Content-Type: application/json")
    return {"type": "http.request", "body": bytes(body)}
