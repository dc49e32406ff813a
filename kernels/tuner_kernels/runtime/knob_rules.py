"""Which values a knob can ever take. Table rows and forced configs are checked against these rules before a launch.

They hold on every shape and device, and allow far more than a search space does. Whether a possible config suits one
shape and device is for a template's `legal` to say.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from tuner_kernels.runtime import launch_options
from tuner_kernels.template import Config

# Triton's limit on the elements of one tensor.
MAX_TILE_ELEMENTS = 2**20
_MAX_INT32 = 2**31 - 1


class Values(NamedTuple):
    """The values that one knob can take, as a test and in words."""

    accepts: Callable[[Any], bool]
    description: str


def whole_numbers(low: int, high: int = _MAX_INT32) -> Values:
    """Accept the ints from `low` to `high`."""
    return Values(lambda x: type(x) is int and low <= x <= high, f"a whole number from {low} to {high:,}")


def powers_of_two(high: int) -> Values:
    """Accept the ints that are a power of two, up to `high`."""
    return Values(lambda x: type(x) is int and 0 < x <= high and not x & (x - 1), f"a power of two up to {high:,}")


def one_of(*values: int | str) -> Values:
    """Accept these values, but not an equal one of another type, such as 1.0 or True for 1."""
    words = f"{', '.join(map(repr, values[:-1]))} or {values[-1]!r}"
    return Values(lambda x: any(type(x) is type(value) and x == value for value in values), words)


TILE_SIZE = powers_of_two(MAX_TILE_ELEMENTS)
LOAD_STYLE = one_of("pointers", "descriptors", "tma")
# For a knob that 0 turns off.
SWITCH = Values(lambda x: isinstance(x, int) and 0 <= x <= _MAX_INT32, "0 for off, or a positive whole number")

_LAUNCH_OPTIONS = {
    "num_warps": powers_of_two(128),
    "num_stages": whole_numbers(0),
    "num_ctas": powers_of_two(16),
    "maxnreg": Values(lambda x: x is None or whole_numbers(1).accepts(x), "a positive whole number, or None"),
    launch_options.GRF_MODE: Values(launch_options.is_grf_mode, "128, 256 or 512"),
}


@dataclass(frozen=True, eq=False)
class KnobRules:
    """The possible values of one kernel's knobs. Triton's launch options are checked for every kernel."""

    knobs: Mapping[str, Values]
    # Describes what is wrong with a combination of values that are each possible. The config may lack any knob.
    conflict: Callable[[Config], str | None] = lambda config: None
    # Whether `knobs` lists them all, so that any other name is an error.
    complete: bool = True
    # Switches for code that uses an unstable part of Triton. The ops turn one on only for a row of the running version.
    experimental: tuple[str, ...] = ()

    def experimental_knob(self, config: Config) -> str | None:
        """Return the name of an experimental switch that a config turns on, if any."""
        return next((name for name in self.experimental if config.get(name)), None)

    def problem(self, config: Config) -> str | None:
        """Say why a whole or partial config can never run correctly, or return None."""
        for name, value in config.items():
            values = self.knobs.get(name) or _LAUNCH_OPTIONS.get(name)
            if values and not values.accepts(value):
                return f"{name} is {value!r:.40}: use {values.description}"
            if not values and self.complete:
                return f"{name} is {value!r:.40}, but there is no such knob: use {', '.join(self.knobs)}"
        return self.conflict(config)


# For a kernel of which nothing else is known.
LAUNCH_OPTION_RULES = KnobRules({}, complete=False)

# Each built-in template adds its rules under its name, so that a table's rows can be checked as it is loaded.
BY_KERNEL: dict[str, KnobRules] = {}


def oversized_tile(config: Config, *tiles: tuple[str, str]) -> str | None:
    """Describe the first tile that is too large for Triton, if any. Each is given as the knobs for its two sides."""
    for rows, cols in tiles:
        if config.get(rows, 1) * config.get(cols, 1) > MAX_TILE_ELEMENTS:
            return f"{rows} is {config[rows]} and {cols} is {config[cols]}: use at most {MAX_TILE_ELEMENTS:,} elements"
    return None
