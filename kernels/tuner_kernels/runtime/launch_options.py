"""Intel's `grf_mode` knob, the registers that each thread gets. It is stored as "128", "256" or "512"."""

import re

from tuner_kernels.hardware import Hardware
from tuner_kernels.template import Config

GRF_MODE = "grf_mode"
LAUNCH_OPTIONS = ("num_warps", "num_stages", "num_ctas", "maxnreg", GRF_MODE)

_OLD_NAMES = {"128": "small", "256": "large"}
_MOST_WARPS = {"128": 64, "256": 32, "512": 32}


def normalize(config: Config, hardware: Hardware) -> Config:
    """The config with its mode in the stored form, or with none if the device has no such option."""
    if GRF_MODE not in config:
        return config
    if not hardware.grf_modes:
        return {name: value for name, value in config.items() if name != GRF_MODE}
    text = str(config[GRF_MODE]).lower()
    mode = next((size for size, old in _OLD_NAMES.items() if old == text), text)
    if mode not in hardware.grf_modes:
        # "auto" and "default" leave the size to the driver, which can choose anew after any update.
        sizes = " or ".join(hardware.grf_modes)
        raise ValueError(f"{GRF_MODE}={config[GRF_MODE]} is not a size that {hardware.name} has: use {sizes}")
    return config | {GRF_MODE: mode}


def to_triton(config: Config, triton_version: str) -> Config:
    """The config as that Triton takes it. Before 3.6 a name that it does not know is silently ignored."""
    if GRF_MODE in config and version_of(triton_version) < (3, 6):
        return config | {GRF_MODE: _OLD_NAMES[config[GRF_MODE]]}
    return config


def allows(config: Config, hardware: Hardware) -> bool:
    """Larger register files leave room for fewer warps. Not every compiler version checks that."""
    if not hardware.grf_modes:
        return True
    # With no mode the driver rebuilds a spilling kernel with 256 registers, and does not look at the warps.
    return (config.get("num_warps") or 1) <= min(hardware.max_warps, _MOST_WARPS[config.get(GRF_MODE, "256")])


def version_of(text: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", text)[:3]))
