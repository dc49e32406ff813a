"""Writes configs and values as Python source, for exported tables and the dashboard."""

import math
from collections.abc import Mapping
from typing import Any

# triton.Config takes these as arguments, and overrides them if they are in its dict.
_CONFIG_ARGUMENTS = ("num_warps", "num_stages", "num_ctas", "maxnreg")


def triton_config(config: Mapping[str, Any]) -> str:
    """Returns the source of a `triton.Config(...)` call for a config."""
    knobs = {name: value for name, value in config.items() if name not in _CONFIG_ARGUMENTS}
    options = (f"{name}={literal(config[name])}" for name in _CONFIG_ARGUMENTS if name in config)
    return f"triton.Config({literal(knobs)}, {', '.join(options)})"


def literal(value: Any) -> str:
    """Returns a value as a Python literal. All text goes through `repr`, so stored names cannot inject code."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{name!r}: {literal(item)}" for name, item in value.items()) + "}"
    # repr writes infinity as `inf`, which is not a literal.
    return repr(value).replace("inf", "1e999") if isinstance(value, float) and math.isinf(value) else repr(value)
