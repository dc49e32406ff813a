"""AMD GPUs, through ROCm's torch."""

import torch

from tuner_kernels.hardware import Core, Footprint, Hardware
from tuner_kernels.template import Config

_WARP_SIZE = 64
_MAX_ACCUMULATORS_PER_THREAD = 256


def describe(index: int) -> Hardware:
    """Query the GPU with this index."""
    card = torch.cuda.get_device_properties(index)
    return Hardware(
        backend="hip",
        name=card.name,
        arch=card.gcnArchName.split(":")[0],
        cores=card.multi_processor_count,
        shared_bytes=card.shared_memory_per_block,
        max_warps=16,
    )


def allows_tf32(hardware: Hardware) -> bool:
    """Return whether torch may use TF32, which only gfx942 has."""
    return hardware.arch == "gfx942" and torch.backends.cuda.matmul.fp32_precision == "tf32"


def core(config: Config, hardware: Hardware) -> Core:
    """Return a compute unit's throughput and resources."""
    return Core(
        flops_per_clock=2048,
        dram_bytes_per_clock=8,
        warp_size=_WARP_SIZE,
        warps_per_mma=1,
        smem_buffers=_smem_buffers(config),
        registers=2**17,
        min_regs_per_thread=32,
        max_regs_per_thread=512,
    )


def fits(config: Config, tiles: Footprint, dtype: str, hardware: Hardware) -> bool:
    """Estimate whether the tiles fit a compute unit's shared memory and registers."""
    return (
        config["num_warps"] <= hardware.max_warps
        and _smem_buffers(config) * tiles.stage_bytes <= hardware.shared_bytes
        and tiles.accumulators <= _MAX_ACCUMULATORS_PER_THREAD * _WARP_SIZE * config["num_warps"]
    )


def _smem_buffers(config: Config) -> int:
    return max(config["num_stages"] - 1, 1)
