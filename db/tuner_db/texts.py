"""Stored values as text."""

import json
import math
from collections.abc import Mapping
from typing import Any

# triton.Config takes these as arguments, and overrides them if they are in its dict.
_OPTIONS = ("num_warps", "num_stages", "num_ctas", "maxnreg")


def canonical(values: Mapping[str, Any]) -> str:
    """The text by which a config or a shape is known."""
    return json.dumps(values, sort_keys=True, separators=(",", ":"))


def spelled(values: Mapping[str, Any]) -> str:
    """A config or a shape as the command line takes it."""
    return ",".join(f"{name}={value}" for name, value in values.items())


def gist(message: str) -> str:
    """A compiler's error quotes source between its first line and its last."""
    lines = [line.strip() for line in message.splitlines() if line.strip(" ^")]
    return " ... ".join(dict.fromkeys(lines[:1] + lines[-1:]))


def triton_config(config: Mapping[str, Any]) -> str:
    knobs = {name: value for name, value in config.items() if name not in _OPTIONS}
    options = (f"{name}={literal(config[name])}" for name in _OPTIONS if name in config)
    return f"triton.Config({literal(knobs)}, {', '.join(options)})"


def literal(value: Any) -> str:
    """Python source. Every name goes through repr, so none can become code."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{name!r}: {literal(item)}" for name, item in value.items()) + "}"
    # repr gives a name for infinity, and a table holds only literals.
    return repr(value).replace("inf", "1e999") if isinstance(value, float) and math.isinf(value) else repr(value)
