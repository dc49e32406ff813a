"""The types that describe a device, and what a config needs of it."""

from dataclasses import dataclass
from typing import NamedTuple


@dataclass(frozen=True)
class Hardware:
    """The facts about a device that a template's `space`, `default`, `legal` and `cost` may depend on."""

    backend: str  # "xpu", "cuda", "hip", or "cpu" for Triton's interpreter
    name: str  # the model, as torch names it
    arch: str  # "pvc", "90", "gfx942"
    cores: int  # Xe cores, multiprocessors or compute units
    shared_bytes: int  # shared memory that one program may use
    max_warps: int
    descriptors: bool = True  # whether kernels can load through tensor descriptors
    grf_modes: tuple[str, ...] = ()  # the register file sizes that Intel's `grf_mode` can ask for


class Core(NamedTuple):
    """The throughput and resources of one core when it runs a given config. The performance model reads these."""

    flops_per_clock: float  # of 16-bit MMAs
    dram_bytes_per_clock: float  # this core's share of the memory bandwidth
    warp_size: int
    warps_per_mma: int  # the warps that share one read of an MMA's operands: 4 for a warp group, or else 1
    smem_buffers: int  # pipeline stages held in shared memory
    registers: int  # 32-bit registers in the whole core
    min_regs_per_thread: int
    max_regs_per_thread: int


class Footprint(NamedTuple):
    """The memory that one program's tiles take. A kernel computes it, and a backend judges whether it fits."""

    stage_bytes: int  # loaded by each iteration of the main loop
    resident_bytes: int  # shared memory that stays in use through the loop
    accumulators: int  # 32-bit values that are live in the loop
