"""Hardware facts and compile options, in one module for each vendor. A backend knows nothing of any kernel."""

import functools
from typing import Protocol

import torch

from tuner_kernels.backends import amd, intel, interpreter, nvidia
from tuner_kernels.hardware import Core, Footprint, Hardware
from tuner_kernels.template import Config


class Backend(Protocol):
    """The functions that each vendor's module defines."""

    def describe(self, index: int) -> Hardware:
        """Query the device with this index."""

    def allows_tf32(self, hardware: Hardware) -> bool:
        """Return whether torch's settings let fp32 matmuls use TF32 on this device."""

    def core(self, config: Config, hardware: Hardware) -> Core:
        """Return one core's throughput and resources under this config."""

    def fits(self, config: Config, tiles: Footprint, dtype: str, hardware: Hardware) -> bool:
        """Estimate whether a config with these tiles fits the device's shared memory and registers."""


BACKENDS: dict[str, Backend] = {"xpu": intel, "cuda": nvidia, "hip": amd, "cpu": interpreter}


@functools.cache
def hardware_of(device: torch.device) -> Hardware:
    """Describe a torch device."""
    # ROCm's torch calls its devices "cuda". Meta tensors are only compiled for, and need no real figures.
    backend = {"cuda": "hip" if torch.version.hip else "cuda", "meta": "cpu"}.get(device.type, device.type)
    if backend not in BACKENDS:
        raise ValueError(f"tensors on {device} are not supported: use an xpu or cuda device")
    return BACKENDS[backend].describe(device.index or 0)


def allows_tf32(device: torch.device) -> bool:
    """Return whether torch's settings let fp32 matmuls use TF32 on this device."""
    hardware = hardware_of(device)
    return BACKENDS[hardware.backend].allows_tf32(hardware)
