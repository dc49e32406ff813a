"""Text forms of configs, shapes and error messages."""

import json
from collections.abc import Mapping
from typing import Any


def canonical(values: Mapping[str, Any]) -> str:
    """Returns a config or shape as JSON with sorted keys, so that equal values give equal text."""
    return json.dumps(values, sort_keys=True, separators=(",", ":"))


def format_kv(values: Mapping[str, Any]) -> str:
    """Formats a config or shape as the command line takes it: `m=64,n=128`."""
    return ",".join(f"{name}={value}" for name, value in values.items())


def summarize_error(message: str) -> str:
    """Shortens an error to its first and last lines. In a compiler error, the lines between them quote source."""
    lines = [line.strip() for line in message.splitlines() if line.strip(" ^")]
    return " ... ".join(dict.fromkeys(lines[:1] + lines[-1:]))
