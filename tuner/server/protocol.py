"""What the client and the server agree on: the token, the limits on a request, and the form of a search's result."""

import os
import re
from collections.abc import Sequence
from typing import Any

from tuner import results
from tuner.errors import BadInput, TunerError

TOKEN_VARIABLE = "TUNER_TOKEN"

MAX_BODY_BYTES = 2**20
MAX_SHAPES = 1000
MAX_OPEN_JOBS = 100
MAX_CONNECTIONS = 500
CLIENT_TIMEOUT_S = 30
_MAX_TOKEN_LENGTH = 4096


class Refused(BadInput):
    """A refused request, with an HTTP status that is more specific than 400."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


def read_token() -> str | None:
    """Returns the shared secret from the environment, or None if there is none."""
    text = os.environ.get(TOKEN_VARIABLE, "").strip()
    if not re.fullmatch(r"[ -~]*", text) or len(text) > _MAX_TOKEN_LENGTH:
        raise BadInput(
            f"${TOKEN_VARIABLE} cannot be sent in a header: use printable ASCII, at most {_MAX_TOKEN_LENGTH} characters"
        )
    return text or None


def check_body_size(size: int) -> None:
    """Refuses a request body of over MAX_BODY_BYTES."""
    if size > MAX_BODY_BYTES:
        raise Refused(413, f"the request is over the limit of {MAX_BODY_BYTES:,} bytes: split it into several")


def check_shape_count(count: int) -> None:
    """Refuses a job with over MAX_SHAPES shapes."""
    if count > MAX_SHAPES:
        raise Refused(413, f"{count:,} shapes are over the limit of {MAX_SHAPES:,} a job: split them into several")


def job_result(found: Sequence[results.SearchResult]) -> dict[str, Any]:
    """Returns a finished job's fields: the JSON, text, error and exit status that a local `tuner search` gives."""
    error = results.search_error(found)
    return {
        "results": [result.to_dict() for result in found],
        "labels": [result.summary.title for result in found],
        "text": results.format_results(found),
        "error": error,
        "exit_status": TunerError.exit_status if error else 0,
    }
