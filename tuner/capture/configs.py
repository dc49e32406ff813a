"""The configs of a captured kernel: the library's own, and those that `--set` and `--widen` add."""

import itertools
from collections.abc import Mapping, Sequence

from tuner.errors import BadInput
from tuner.search.space import distinct, parse_value
from tuner_db import canonical
from tuner_kernels.runtime.launch_options import GRF_MODE
from tuner_kernels.template import Config, Value

WIDENED: dict[str, Sequence[Value]] = {"num_warps": (1, 2, 4, 8, 16, 32), "num_stages": (1, 2, 3, 4, 5, 6)}
MAX_CONFIGS = 50_000


def own_settings(listed: Sequence[Config], settings: Mapping[str, Sequence[str]]) -> dict[str, Sequence[Value]]:
    """Return the values that `--set` gives to the knobs that this kernel has. The GRF mode is not among them."""
    names = {name.lower(): name for config in listed for name in config if name != GRF_MODE}
    own: dict[str, Sequence[Value]] = {}
    for given, texts in settings.items():
        if name := names.get(given.lower()):
            own[name] = [parse_value(name, text, (each[name] for each in listed if name in each)) for text in texts]
    return own


def expand(listed: Sequence[Config], settings: Mapping[str, Sequence[Value]], widen: bool) -> list[Config]:
    """Return each listed config with every combination of the `--set` values. `widen` adds other warps and stages."""
    if len(configs := _with_values(listed, settings)) == MAX_CONFIGS:
        raise BadInput(f"--set gives a kernel {MAX_CONFIGS:,} configs or more: give fewer values")
    if widen:
        configs += _with_values(configs, {name: values for name, values in WIDENED.items() if name not in settings})
    return distinct(configs)


def recorded_key(config: Config) -> str:
    """Return the text under which a config's grid is recorded. The GRF mode and unset knobs are left out."""
    stated = {name: value for name, value in config.items() if value is not None and (name, value) != ("num_ctas", 1)}
    return canonical({name: value for name, value in stated.items() if name != GRF_MODE})


def is_among(config: Config, listed: Sequence[Config]) -> bool:
    """Return whether a config is one of these, in any GRF mode."""
    return recorded_key(config) in map(recorded_key, listed)


def _with_values(configs: Sequence[Config], values: Mapping[str, Sequence[Value]]) -> list[Config]:
    rest = distinct({name: value for name, value in config.items() if name not in values} for config in configs)
    combined = (
        each | dict(zip(values, row, strict=True)) for each in rest for row in itertools.product(*values.values())
    )
    return list(itertools.islice(combined, MAX_CONFIGS))
