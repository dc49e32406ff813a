"""The client behind `--server`: runs `tuner search` and `tuner export` on a server."""

import json
import logging
import math
import os
import re
import ssl
import time
import urllib.parse
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import httpx2

from tuner.errors import BadInput, TunerError, describe_error
from tuner.files import check_replaceable, write_atomically
from tuner.kernel_names import is_file, name_in_file
from tuner.results import ExportResult
from tuner.search.options import Progress, ProgressFactory
from tuner.server import protocol

log = logging.getLogger(__name__)

# How long to keep retrying. A server that has never answered is more likely mistyped than restarting.
_FIRST_CONTACT_WAIT_S = 10.0
_RESTART_WAIT_S = 600.0
_RETRY_S = 0.5
_CONNECT_TIMEOUT_S = 10
_RETRIED_STATUSES = (502, 503, 504)
# These mean that the request was valid but the work failed, so the command exits 1 and not 2.
_FAILURE_STATUSES = (409, 429)
_POLL_S = 0.3
_WARN_IF_QUEUED_S = 3
# The server checks the rows on its device before it responds.
_EXPORT_TIMEOUT_S = 6 * 3600


def search(
    url: str, sources: Mapping[str, Any], options: Mapping[str, Any], progress: ProgressFactory
) -> dict[str, Any]:
    """Submits a search, shows its progress, and returns the finished job as `schemas.Job` describes it.

    `sources` has the fields of `workloads.sources.Sources`, and `options` the other fields of `schemas.Search`.
    """
    client, shapes = Client(url), _read_shapes(sources)
    protocol.check_shape_count(len(shapes))
    job = client.call("POST", "/v1/jobs", {"shapes": shapes, **options})
    path, display, warn_at = f"/v1/jobs/{job['id']}", _JobDisplay(progress), time.monotonic() + _WARN_IF_QUEUED_S
    try:
        display.update(job)
        while job["state"] in ("queued", "running"):
            if job["state"] == "queued" and time.monotonic() > warn_at:
                log.warning("Job %d is queued for %s.", job["id"], job["device"])
                warn_at = math.inf
            time.sleep(_POLL_S)
            display.update(job := client.call("GET", path))
    except KeyboardInterrupt:
        # Others may be waiting for the same job.
        log.warning("Job %d is still running. Watch or cancel it at %s/queue/%d", job["id"], client.url, job["id"])
        raise
    if job["state"] == "cancelled":
        raise TunerError(f"job {job['id']} was cancelled: its finished trials are stored, so run this again to resume")
    return job


def export(url: str, out: Path, **options: Any) -> ExportResult:
    """Has the server export a table, and writes it to `out`. `options` has the fields of `schemas.Export`."""
    check_replaceable(out, "table")
    names = _names(options["kernel"])
    # An older server takes no list.
    kernel = names if len(names) > 1 else next(iter(names), None)
    request = options | {"format": out.suffix.lower().removeprefix("."), "kernel": kernel}
    response = Client(url).call("POST", "/v1/table", request, _EXPORT_TIMEOUT_S)
    for note in response["notes"]:
        log.warning("%s", note)
    write_atomically(out, response["table"])
    return ExportResult(out, response["rows"], response["unchecked"], response["remarks"])


class Client:
    """Sends JSON requests to one server, and raises the server's errors as a local run would raise them."""

    def __init__(self, url: str) -> None:
        try:
            parts = urllib.parse.urlsplit(url)
            _ = parts.port  # raises if it is not a port number
        except ValueError as error:
            raise BadInput("the server's URL cannot be read: write http://HOST:PORT") from error
        if parts.scheme not in ("http", "https") or not parts.hostname or "@" in parts.netloc or parts.query:
            raise BadInput(
                f"the server's URL must be as http://HOST:PORT, with any token in ${protocol.TOKEN_VARIABLE}"
            )
        self.url, self._root = url.rstrip("/"), f"{parts.scheme}://{parts.netloc}{parts.path.rstrip('/')}"
        token = protocol.read_token()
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
        protocol.check_body_size(len(content or b""))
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
        except (ValueError, RecursionError):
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
    while error is not None and not isinstance(error, OSError):
        error = error.__cause__ or error.__context__
    return error


def _names(kernels: Sequence[str]) -> list[str]:
    """Returns the names to send for --kernel values. A server reads no file that a request names."""
    return list(dict.fromkeys(name_in_file(kernel) if is_file(kernel) else kernel for kernel in kernels))


def _read_shapes(sources: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Returns the shapes to send. Files are read here, which imports torch. Plain --shape text is sent unparsed."""
    kernels, texts = sources["kernel"], sources["texts"]
    values = (value for text in texts for value in re.findall(r"=\s*([^,\s]+)", text))
    names_file = any(not value.isdigit() and os.path.isfile(os.path.expanduser(value)) for value in values)
    if kernels and texts and not names_file and not any(sources[name] for name in sources.keys() - {"kernel", "texts"}):
        return [{"kernel": name, "shape": text} for name in _names(kernels) for text in texts]
    from tuner.templates import BUILT_IN
    from tuner.workloads.sources import Sources, gather

    if name := next((each for each in kernels if not is_file(each) and each.lower() not in BUILT_IN), None):
        raise BadInput(f"shape files and models are read here, which needs {name}'s template: give it as FILE.py:NAME")
    entries = gather(Sources(**sources))
    return [{"kernel": entry.template.name, "shape": entry.shape, "count": entry.count} for entry in entries]


class _JobDisplay:
    """Shows a remote job's warnings and progress as a local search would show them."""

    def __init__(self, progress: ProgressFactory) -> None:
        self._progress = progress
        self._warnings_shown = 0
        self._bars: dict[int, Progress] = {}
        self._shown: dict[int, dict[str, Any]] = {}

    def update(self, job: Mapping[str, Any]) -> None:
        """Shows what has changed since the last poll."""
        for note in job["notes"][self._warnings_shown :]:
            log.warning("%s", note)
        self._warnings_shown = max(self._warnings_shown, len(job["notes"]))
        for index, entry in enumerate(job["progress"]):
            if index not in self._bars:
                self._bars[index] = self._progress(entry["label"])
            if entry["total"] is not None and entry != self._shown.get(index):
                self._shown[index] = entry
                self._bars[index](entry["done"], entry["total"], entry["best_us"] or math.inf)
