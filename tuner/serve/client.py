"""Calls a server. http.client follows no redirect and uses no proxy, so the token goes only where it was told to."""

import contextlib
import http.client
import json
import logging
import os
import re
import ssl
import time
import urllib.parse
from typing import Any

from tuner.errors import BadInput, TunerError, describe_error
from tuner.serve import limits

log = logging.getLogger(__name__)

TOKEN_VARIABLE = "TUNER_TOKEN"

# A server that has never answered is more likely mistyped than restarting.
_FIRST_PATIENCE_S = 10.0
_PATIENCE_S = 600.0
_RETRY_S = 0.5
_CONNECT_TIMEOUT_S = 10
_AWAY = (502, 503, 504)
# The request was sound, and the job failed.
_FAILED = (409, 429)


def token() -> str | None:
    text = os.environ.get(TOKEN_VARIABLE, "").strip()
    if not re.fullmatch(r"[ -~]*", text):
        raise BadInput(f"${TOKEN_VARIABLE} cannot be sent in a header: use printable ASCII")
    return text or None


class Client:
    def __init__(self, url: str) -> None:
        try:
            parts = urllib.parse.urlsplit(url)
            self._port = parts.port or (443 if parts.scheme == "https" else 80)
        except ValueError as error:
            raise BadInput("the server's URL cannot be read: write http://HOST:PORT") from error
        if parts.scheme not in ("http", "https") or not parts.hostname or "@" in parts.netloc or parts.query:
            raise BadInput(f"the server's URL must be as http://HOST:PORT, with any token in ${TOKEN_VARIABLE}")
        self.url, self._host, self._root = url.rstrip("/"), parts.hostname, parts.path.rstrip("/")
        self._kind = http.client.HTTPSConnection if parts.scheme == "https" else http.client.HTTPConnection
        self._headers = {"Content-Type": "application/json"}
        if secret := token():
            self._headers["Authorization"] = f"Bearer {secret}"
        self._patience_s = _FIRST_PATIENCE_S

    def call(self, method: str, path: str, body: Any = None, timeout_s: float = 180) -> dict[str, Any]:
        """Waits for a server that is away. Every route is safe to call twice."""
        data = None if body is None else json.dumps(body, separators=(",", ":")).encode()
        limits.check_body(len(data or b""))
        away_since = None
        while True:
            try:
                status, text = self._send(method, path, data, timeout_s)
                if status not in _AWAY:
                    return self._answer(status, text)
                cause = f"status {status}"
            except (ssl.SSLCertVerificationError, http.client.InvalidURL) as error:
                raise BadInput(f"cannot use {self.url} ({error}): check --server") from error
            except (OSError, http.client.HTTPException) as error:
                cause = describe_error(error)
            if away_since is None:
                away_since = time.monotonic()
                if self._patience_s > _FIRST_PATIENCE_S:
                    log.warning("Waiting for %s to come back (%s).", self.url, cause)
            if time.monotonic() - away_since >= self._patience_s:
                raise TunerError(f"cannot reach {self.url} ({cause}): check that it is up, and run this again")
            time.sleep(_RETRY_S)

    def _send(self, method: str, path: str, data: bytes | None, timeout_s: float) -> tuple[int, bytes]:
        with contextlib.closing(self._kind(self._host, self._port, timeout=_CONNECT_TIMEOUT_S)) as connection:
            connection.connect()
            connection.sock.settimeout(timeout_s)
            connection.request(method, self._root + path, data, self._headers)
            response = connection.getresponse()
            self._patience_s = _PATIENCE_S
            return response.status, response.read()

    def _answer(self, status: int, text: bytes) -> dict[str, Any]:
        if 300 <= status < 400:
            raise BadInput(f"{self.url} redirects, and is not followed: give --server the final address")
        try:
            answer = json.loads(text)
        except ValueError:
            answer = None
        if not isinstance(answer, dict) or (status >= 400 and "error" not in answer):
            raise TunerError(f"{self.url} gave status {status}, and no tuner's answer: check --server, and its log")
        if status < 400:
            return answer
        for note in answer.get("notes", ()):
            log.warning("%s", note)
        raise (TunerError if status >= 500 or status in _FAILED else BadInput)(answer["error"])
