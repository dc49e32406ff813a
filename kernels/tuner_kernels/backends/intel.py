"""Intel GPUs. `num_stages` is a prefetch depth here and takes no shared memory, so registers are the limit."""

import torch
import triton

from tuner_kernels.hardware import Core, Footprint, Hardware
from tuner_kernels.runtime.launch_options import GRF_MODE, version_of
from tuner_kernels.template import Config

_ARCH_BY_ID_BYTE = {0x0B: "pvc", 0xE2: "bmg"}
_REGISTER_BYTES = 64


def describe(index: int) -> Hardware:
    """Query the GPU with this index."""
    card = torch.xpu.get_device_properties(index)
    arch = _ARCH_BY_ID_BYTE.get(card.device_id >> 8)
    arch = arch or triton.runtime.driver.active.get_current_target().arch.get("arch") or f"{card.device_id:#06x}"
    largest = ("512",) if arch == "cri" and version_of(triton.__version__) >= (3, 7, 2) else ()
    return Hardware(
        backend="xpu",
        name=card.name,
        arch=arch,
        cores=card.gpu_subslice_count,
        shared_bytes=card.local_mem_size,
        max_warps=card.max_num_sub_groups,
        grf_modes=("128", "256", *largest),
    )


def allows_tf32(hardware: Hardware) -> bool:
    """Return whether torch lets oneDNN use TF32."""
    return bool(torch.backends.mkldnn.allow_tf32)


def core(config: Config, hardware: Hardware) -> Core:
    """Return an Xe core's throughput and resources."""
    flops, dram_bytes = (4096, 14) if hardware.arch == "pvc" else (2048, 8)
    # The GRF mode fixes a thread's registers, whatever the kernel needs, and so sets the occupancy.
    regs_per_thread = int(config[GRF_MODE])
    return Core(
        flops_per_clock=flops,
        dram_bytes_per_clock=dram_bytes,
        warp_size=16,
        warps_per_mma=1,
        smem_buffers=0,
        registers=2**17,
        min_regs_per_thread=regs_per_thread,
        max_regs_per_thread=regs_per_thread,
    )


def fits(config: Config, tiles: Footprint, dtype: str, hardware: Hardware) -> bool:
    """Rule out only accumulators of over twice the registers, since some of Intel's own best configs spill."""
    return register_pressure(config, tiles) <= 2


def register_pressure(config: Config, tiles: Footprint) -> float:
    """Return the fraction of a program's registers that its accumulators take."""
    return 4 * tiles.accumulators / (register_bytes_per_warp(config) * config["num_warps"])


def register_bytes_per_warp(config: Config) -> int:
    """Return the size of one warp's register file in the config's GRF mode."""
    return int(config[GRF_MODE]) * _REGISTER_BYTES
