"""NVIDIA GPUs."""

import functools
from typing import Any

import torch
import triton

from tuner_kernels.common.math import INTERPRETED
from tuner_kernels.hardware import Core, Footprint, Hardware
from tuner_kernels.template import Config

_WARP_SIZE = 32
# A warp-group MMA (Hopper and later) needs a tile of at least this many rows.
_WGMMA_ROWS = 64
# A multiprocessor's 16-bit FLOPs and DRAM bytes per clock, on the data centre cards and on all others.
_RATES = {"80": (2048, 12), "90": (4096, 16), "100": (8192, 28), "103": (8192, 28)}
_OTHER_RATES = 1024, 4


def describe(index: int) -> Hardware:
    """Query the GPU with this index."""
    card: Any = torch.cuda.get_device_properties(index)
    return Hardware(
        backend="cuda",
        name=card.name,
        arch=f"{card.major}{card.minor}",
        cores=card.multi_processor_count,
        shared_bytes=card.shared_memory_per_block_optin,
        max_warps=32,
        descriptors=card.major >= 9,
    )


def allows_tf32(hardware: Hardware) -> bool:
    """Return whether torch lets cuBLAS use TF32."""
    return torch.backends.cuda.matmul.fp32_precision == "tf32"


def core(config: Config, hardware: Hardware) -> Core:
    """Return a multiprocessor's throughput and resources. Without warp-group MMAs, Hopper runs at half its rate."""
    flops, dram_bytes = _RATES.get(hardware.arch, _OTHER_RATES)
    has_wgmma = flops > 2048
    uses_wgmma = has_wgmma and config.get("BLOCK_M", 0) >= _WGMMA_ROWS and config["num_warps"] >= 4
    return Core(
        flops_per_clock=flops / 2 if has_wgmma and not uses_wgmma else flops,
        dram_bytes_per_clock=dram_bytes,
        warp_size=_WARP_SIZE,
        warps_per_mma=4 if uses_wgmma else 1,
        smem_buffers=max(config["num_stages"] - (not uses_wgmma), 1),
        registers=2**16,
        min_regs_per_thread=32,
        max_regs_per_thread=config.get("maxnreg") or 255,
    )


def fits(config: Config, tiles: Footprint, dtype: str, hardware: Hardware) -> bool:
    """Estimate whether the tiles fit a multiprocessor's shared memory and registers, and compile in good time."""
    # Warp-group MMAs read shared memory while the next load arrives, so they keep one more buffer.
    asynchronous = int(hardware.arch) >= 90 and config.get("BLOCK_M", 0) >= _WGMMA_ROWS and dtype != "fp32"
    smem_buffers = max(config["num_stages"] - (not asynchronous), 1)
    # fp32 dots are unrolled into scalar FMAs, and large tiles of them take minutes to compile.
    accumulators_per_thread = 64 if dtype == "fp32" else (config.get("maxnreg") or 232) - 32
    threads = _WARP_SIZE * config["num_warps"]
    return (
        config["num_warps"] <= hardware.max_warps
        and smem_buffers * tiles.stage_bytes + tiles.resident_bytes <= hardware.shared_bytes
        # Pointer loads are unrolled too, and over 512 bytes for each thread take ptxas half a minute.
        and (config.get("LOADS", "pointers") != "pointers" or tiles.stage_bytes <= 512 * threads)
        and tiles.accumulators <= accumulators_per_thread * threads
    )


def target_capability() -> int:
    """Return the compute capability that Triton now compiles for, or 0 if the target is not an NVIDIA GPU.

    It asks Triton's driver, because a compile worker has only meta tensors, which name no device.
    """
    return 0 if INTERPRETED else _capability_of(triton.runtime.driver.active.get_current_device())


def pdl_options(capability: int) -> dict[str, bool]:
    """Return the options for a programmatic dependent launch, which may overlap the kernel before it."""
    return {"launch_pdl": True} if capability >= 90 else {}


@functools.cache
def _capability_of(device: object) -> int:
    target = triton.runtime.driver.active.get_current_target()
    return target.arch if target.backend == "cuda" else 0
