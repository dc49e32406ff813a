"""Writes configs and values as Python source, for exported tables and the dashboard."""

import math
from collections.abc import Mapping
from typing import Any

# triton.Config takes these as arguments, and overrides them if they are in its dict.
_OPTIONS = ("num_warps", "num_stages", "num_ctas", "maxnreg")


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
