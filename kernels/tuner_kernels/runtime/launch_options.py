"""Triton's launch options: the knobs of a config that go to the compiler, and are not arguments of the kernel.

One needs special handling. Intel's `grf_mode` sets each thread's registers, exists on no other device, and has had
two spellings. Configs hold it as "128", "256" or "512".
"""

import re

from tuner_kernels.hardware import Hardware
from tuner_kernels.template import Config, Space

GRF_MODE = "grf_mode"
LAUNCH_OPTIONS = ("num_warps", "num_stages", "num_ctas", "maxnreg", GRF_MODE)

_DEFAULT_GRF_MODE = "256"
_NAMES_BEFORE_TRITON_3_6 = {"128": "small", "256": "large"}
_MAX_WARPS = {"128": 64, "256": 32, "512": 32}


def device_space(hardware: Hardware) -> Space:
    """Return the options that this device adds to every built-in kernel's space, with their values."""
    return {GRF_MODE: hardware.grf_modes} if hardware.grf_modes else {}


def device_defaults(hardware: Hardware) -> Config:
    """Return the default of each option in `device_space`."""
    return {GRF_MODE: _DEFAULT_GRF_MODE} if hardware.grf_modes else {}


def is_grf_mode(value: object) -> bool:
    """Return whether a value names a `grf_mode` that some device has, in any spelling."""
    return _grf_size(value) in _MAX_WARPS


def normalize(config: Config, hardware: Hardware) -> Config:
    """Return the config with `grf_mode` spelled as it is stored, or without it if the device has no such option."""
    if GRF_MODE not in config:
        return config
    if not hardware.grf_modes:
        return {name: value for name, value in config.items() if name != GRF_MODE}
    if (mode := _grf_size(config[GRF_MODE])) not in hardware.grf_modes:
        # This refuses "auto" and "default" too: they leave the size to the driver, whose choice may change.
        sizes = " or ".join(hardware.grf_modes)
        raise ValueError(f"{GRF_MODE}={config[GRF_MODE]} is not a size that {hardware.name} has: use {sizes}")
    return config | {GRF_MODE: mode}


def stored_grf_mode(mode: object) -> str:
    """Return the stored spelling of a library's `grf_mode`. One that leaves the size to the driver counts as "128"."""
    return _grf_size(mode) if is_grf_mode(mode) else "128"


def to_triton(config: Config, triton_version: str) -> Config:
    """Return the config with `grf_mode` spelled for this Triton. Versions before 3.6 silently ignore the new names."""
    if GRF_MODE in config and version_of(triton_version) < (3, 6):
        return config | {GRF_MODE: _NAMES_BEFORE_TRITON_3_6[config[GRF_MODE]]}
    return config


def allows(config: Config, hardware: Hardware) -> bool:
    """Return whether the config's warps fit in its `grf_mode`. Not every version of Intel's compiler checks this."""
    if not hardware.grf_modes:
        return True
    # With no mode, the driver rebuilds a kernel that spills with 256 registers, however many warps it has.
    return (config.get("num_warps") or 1) <= min(hardware.max_warps, _MAX_WARPS[config.get(GRF_MODE, "256")])


def check(config: Config, hardware: Hardware) -> None:
    """Raise ValueError if the config has more warps than the device, or its `grf_mode`, allows."""
    if not allows(config, hardware):
        raise ValueError("config has too many warps for its grf_mode: use at most 32, or 64 with grf_mode 128")
    if (warps := config.get("num_warps") or 1) > hardware.max_warps:
        raise ValueError(f"config's num_warps is {warps}: use at most {hardware.max_warps} on {hardware.name}")


def version_of(text: str) -> tuple[int, ...]:
    """Parse a version such as "3.7.1+git" into up to three numbers."""
    return tuple(map(int, re.findall(r"\d+", text)[:3]))


def _grf_size(value: object) -> str:
    text = str(value).lower()
    return next((size for size, old in _NAMES_BEFORE_TRITON_3_6.items() if old == text), text)
