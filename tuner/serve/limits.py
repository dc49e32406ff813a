"""What one request may ask for."""

import os
import re

from tuner.errors import BadInput

TOKEN_VARIABLE = "TUNER_TOKEN"
MOST_BODY_BYTES = 2**20
MOST_SHAPES = 1000
MOST_OPEN_JOBS = 100


class Refused(BadInput):
    """Bad input, with an HTTP status that says more than 400."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


def read_token() -> str | None:
    """Returns the shared secret from the environment, or None if there is none."""
    text = os.environ.get(TOKEN_VARIABLE, "").strip()
    if not re.fullmatch(r"[ -~]*", text):
        raise BadInput(f"${TOKEN_VARIABLE} cannot be sent in a header: use printable ASCII")
    return text or None


def check_body(size: int) -> None:
    if size > MOST_BODY_BYTES:
        raise Refused(413, f"the request is over the limit of {MOST_BODY_BYTES:,} bytes: split it into several")


def check_shapes(count: int) -> None:
    if count > MOST_SHAPES:
        raise Refused(413, f"{count:,} shapes are over the limit of {MOST_SHAPES:,} a job: split them into several")
