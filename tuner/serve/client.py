"""The HTTP client behind `--server`."""

import json
import logging
import ssl
import time
import urllib.parse
from typing import Any

import httpx2

from tuner.errors import BadInput, TunerError, describe_error
from tuner.serve import limits

log = logging.getLogger(__name__)

# How long to keep retrying. A server that has never answered is more likely mistyped than restarting.
_FIRST_CONTACT_WAIT_S = 10.0
_RESTART_WAIT_S = 600.0
_RETRY_S = 0.5
_CONNECT_TIMEOUT_S = 10
_RETRIED_STATUSES = (502, 503, 504)
# These mean that the request was valid but the work failed, so the command exits 1 and not 2.
_FAILURE_STATUSES = (409, 429)


class Client:
    """Sends JSON requests to one server, and raises the server's errors as a local run would raise them."""

    def __init__(self, url: str) -> None:
        try:
            parts = urllib.parse.urlsplit(url)
            _ = parts.port  # raises if it is not a port number
        except ValueError as error:
            raise BadInput("the server's URL cannot be read: write http://HOST:PORT") from error
        if parts.scheme not in ("http", "https") or not parts.hostname or "@" in parts.netloc or parts.query:
            raise BadInput(f"the server's URL must be as http://HOST:PORT, with any token in ${limits.TOKEN_VARIABLE}")
        self.url, self._root = url.rstrip("/"), f"{parts.scheme}://{parts.netloc}{parts.path.rstrip('/')}"
        token = limits.read_token()
        self._http = httpx2.Client(
            headers={"Content-Type": "application/json"} | ({"Authorization": f"Bearer {token}"} if token else {}),
            # No redirects and no proxies, so that the token goes only to the URL that the user gave.
            follow_redirects=False,
            trust_env=False,
            verify=ssl.create_default_context(),
            # No connection stays open between requests, so there is nothing to close.
            limits=httpx2.Limits(max_keepalive_connections=0),
        )
        self._has_answered = False

    def call(self, method: str, path: str, body: Any = None, timeout_s: float = 180) -> dict[str, Any]:
        """Returns a route's JSON response. Retries while the server is unreachable, since every route is idempotent."""
        content = None if body is None else json.dumps(body, separators=(",", ":")).encode()
        limits.check_body(len(content or b""))
        timeout = httpx2.Timeout(timeout_s, connect=_CONNECT_TIMEOUT_S)
        failing_since = None
        while True:
            try:
                response = self._http.request(method, self._root + path, content=content, timeout=timeout)
                self._has_answered = True
                if response.status_code not in _RETRIED_STATUSES:
                    return self._parse(response)
                cause = f"status {response.status_code}"
            except (httpx2.RequestError, httpx2.InvalidURL) as error:
                reason = _socket_error(error) or error
                if isinstance(reason, ssl.SSLCertVerificationError | httpx2.InvalidURL):
                    raise BadInput(f"cannot use {self.url} ({reason}): check --server") from error
                cause = describe_error(reason)
            if failing_since is None:
                failing_since = time.monotonic()
                if self._has_answered:
                    log.warning("Waiting for %s to come back (%s).", self.url, cause)
            if time.monotonic() - failing_since >= (_RESTART_WAIT_S if self._has_answered else _FIRST_CONTACT_WAIT_S):
                raise TunerError(f"cannot reach {self.url} ({cause}): check that it is up, and run this again")
            time.sleep(_RETRY_S)

    def _parse(self, response: httpx2.Response) -> dict[str, Any]:
        status = response.status_code
        if 300 <= status < 400:
            raise BadInput(f"{self.url} redirects, and is not followed: give --server the final address")
        try:
            body = response.json()
        except ValueError:
            body = None
        if not isinstance(body, dict) or (status >= 400 and "error" not in body):
            raise TunerError(f"{self.url} gave status {status}, and no tuner's answer: check --server, and its log")
        if status < 400:
            return body
        for note in body.get("notes", ()):
            log.warning("%s", note)
        raise (TunerError if status >= 500 or status in _FAILURE_STATUSES else BadInput)(body["error"])


def _socket_error(error: BaseException | None) -> OSError | None:
    """Returns the socket or TLS error that the HTTP library wrapped, if there is one."""
    while error and not isinstance(error, OSError):
        error = error.__cause__ or error.__context__
    return error
