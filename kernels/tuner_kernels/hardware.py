"""What templates may know about a device."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Hardware:
    backend: str  # "xpu", "cuda", "hip", or "cpu" for Triton's interpreter
    name: str  # the model, as torch names it
    arch: str  # "pvc", "90", "gfx942"
    cores: int  # Xe cores, multiprocessors or compute units
    shared_bytes: int  # shared memory that one program may use
    max_warps: int
    descriptors: bool = True  # whether kernels can load through tensor descriptors
    grf_modes: tuple[str, ...] = ()  # the register file sizes that Intel's `grf_mode` can ask for
