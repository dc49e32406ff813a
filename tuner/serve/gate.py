"""Refuses a request before any route sees it."""

import base64
import hmac
import re
from collections.abc import Collection

from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tuner.serve import limits
from tuner.serve.limits import Refused

_LOOPBACK = ("localhost", "127.0.0.1", "::1")


class Gate:
    def __init__(self, app: ASGIApp, token: str | None, hosts: Collection[str]) -> None:
        self._app, self._token = app, token
        self._hosts = {name.lower().strip("[]") for name in (*_LOOPBACK, *hosts)}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        try:
            self._check_host(headers, scope)
            _check_site(headers)
            self._check_token(headers)
            unread = [await _body(headers, receive)]
        except Refused as refusal:
            # Basic, so that a browser asks for the token.
            challenge = {"WWW-Authenticate": 'Basic realm="tuner"'} if refusal.status == 401 else None
            return await JSONResponse({"error": str(refusal)}, refusal.status, challenge)(scope, receive, send)

        async def again() -> Message:
            return unread.pop() if unread else await receive()

        await self._app(scope, again, send)

    def _check_host(self, headers: Headers, scope: Scope) -> None:
        """A page can point its own name at this address, and would then count as the same site."""
        host = headers.get("host", "")
        found = re.fullmatch(r"(?:\[([^]]+)\]|([^:]+))(?::\d+)?", host.lower())
        reached_at = (scope.get("server") or [None])[0]
        if not found or (found[1] or found[2]) not in {*self._hosts, reached_at}:
            raise Refused(403, f"this server does not answer to {host!r}: use its address, or give it --allow-host")

    def _check_token(self, headers: Headers) -> None:
        if self._token and not hmac.compare_digest(_offered(headers), self._token.encode()):
            raise Refused(
                401, "the token is missing or wrong: set $TUNER_TOKEN, or in a browser give it as the password"
            )


def _check_site(headers: Headers) -> None:
    own = [f"{scheme}://{headers['host'].lower()}" for scheme in ("http", "https")]
    foreign = headers.get("origin", own[0]).lower() not in own
    if foreign or headers.get("sec-fetch-site", "none") not in ("none", "same-origin"):
        raise Refused(403, "requests from other sites are refused: type this address into the browser")


def _offered(headers: Headers) -> bytes:
    scheme, _, value = headers.get("authorization", "").partition(" ")
    if scheme.lower() == "basic":
        try:
            return base64.b64decode(value).partition(b":")[2]
        except ValueError:
            return b""
    return value.strip().encode() if scheme.lower() == "bearer" else b""


async def _body(headers: Headers, receive: Receive) -> Message:
    """Counted as it comes, since a chunked body states no length."""
    stated = headers.get("content-length", "")
    limits.check_body(int(stated) if stated.isdecimal() else 0)
    body, more = bytearray(), True
    while more:
        message = await receive()
        if message["type"] != "http.request":
            return message
        body += message.get("body", b"")
        limits.check_body(len(body))
        more = message.get("more_body", False)
    # A form on another site can send the other types without asking first.
    if body and headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
        raise Refused(415, "the body must be JSON: send Content-Type: application/json")
    return {"type": "http.request", "body": bytes(body)}
