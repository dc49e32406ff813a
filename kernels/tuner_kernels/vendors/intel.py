"""Intel GPUs. Stages are a prefetch depth here and take no shared memory; registers are what runs out."""

import functools
import itertools

import torch
import triton

from tuner_kernels.hardware import Hardware
from tuner_kernels.template import Config, Shape, Space
from tuner_kernels.vendors import footprint, grf
from tuner_kernels.vendors.plan import Core, Plan, configs

_ARCH_BY_ID_BYTE = {0x0B: "pvc", 0xE2: "bmg"}
_REGISTER_BYTES = 64

# Each plan fills in the device's own GRF modes.
_ATTENTION: Space = {
    "BLOCK_M": [16, 32, 64, 128, 256],
    "BLOCK_N": [16, 32, 64, 128],
    "num_stages": [1, 2, 3, 4],
    "num_warps": [2, 4, 8, 16, 32, 64],
    "grf_mode": [],
    "LOADS": ["pointers", "descriptors"],
    "PEEL": [0, 1],
}
_GEMM: Space = {
    "BLOCK_M": [8, 16, 32, 64, 128, 256],
    "BLOCK_N": [32, 64, 128, 256, 512, 1024],
    "BLOCK_K": [16, 32, 64],
    "num_stages": [1, 2, 3, 4],
    "num_warps": [4, 8, 16, 32, 64],
    "grf_mode": [],
    "LOADS": ["pointers", "descriptors"],
    "GROUP_M": [1, 4, 8, 16],
    "PERSISTENT": [0],
    "SUBTILE": [1],
}


def describe(index: int) -> Hardware:
    card = torch.xpu.get_device_properties(index)
    arch = _ARCH_BY_ID_BYTE.get(card.device_id >> 8)
    arch = arch or triton.runtime.driver.active.get_current_target().arch.get("arch") or f"{card.device_id:#06x}"
    largest = ("512",) if arch == "cri" and grf.version_of(triton.__version__) >= (3, 7, 2) else ()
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
    return bool(torch.backends.mkldnn.allow_tf32)


def core(config: Config, hardware: Hardware) -> Core:
    flops, memory_bytes = (4096, 14) if hardware.arch == "pvc" else (2048, 8)
    # The mode, and not the kernel's need, sets a thread's registers, and so how many threads an Xe core holds.
    held = int(config["grf_mode"])
    return Core(
        flops, memory_bytes, lanes=16, team=1, buffers=0, registers=2**17, fewest_registers=held, most_registers=held
    )


@functools.cache
def plan(family: str, hardware: Hardware) -> Plan:
    space, picks, tiles = _FAMILIES[family]
    return Plan({**space, "grf_mode": hardware.grf_modes}, picks, lambda c, s, h: _fits(c, h, tiles(c, s)))


def _fits(config: Config, hardware: Hardware, tiles: footprint.Footprint) -> bool:
    # Only the hopeless is ruled out: some of Intel's own choices spill.
    register_bytes = int(config["grf_mode"]) * _REGISTER_BYTES * config["num_warps"]
    return grf.allows(config, hardware) and 4 * tiles.accumulators <= 2 * register_bytes


def _attention_picks(shape: Shape, hardware: Hardware) -> list[Config]:
    """The configs of Intel's attention benchmarks, then some that need no alignment."""
    narrow, wide = (128, 64, 3, 8), (128, 32, 3, 16)
    leaders = [narrow, wide] if shape["d"] <= 64 else [wide, narrow]
    others = [row for row in itertools.product((128, 256), (32, 64), (2, 3, 4), (8, 16, 32)) if row not in leaders]
    return configs(
        _ATTENTION,
        *((*row, "256", "descriptors", 1) for row in leaders + others),
        (64, 32, 2, 8, "256", "pointers", 1),
        *((side, side, 3, side // 8, "256", "descriptors", 1) for side in (64, 32)),
        (16, 16, 1, 4, "256", "pointers", 1),
    )


def _decode_picks(shape: Shape, hardware: Hardware) -> list[Config]:
    tiles = [(16, 64, 3, 4, "256", loads, 0) for loads in ("descriptors", "pointers")]
    return configs(_ATTENTION, *tiles, (16, 16, 1, 4, "256", "pointers", 0))


def _gemm_picks(shape: Shape, hardware: Hardware) -> list[Config]:
    """The configs of Intel's GEMM benchmarks, then some that need no alignment."""
    # BLOCK_M, BLOCK_N, BLOCK_K, warps, registers, GROUP_M
    large = [(256, 256, 32, 32, "256", 4), (256, 128, 32, 32, "256", 4), (256, 128, 32, 64, "128", 4)]
    medium = [(64, 128, 32, 32, "256", 4)]
    thin = [(8, 512, 64, 32, "256", 1), (8, 512, 64, 64, "128", 1)]
    batched = [(128, 1024, 16, 32, "256", 4), (8, 128, 64, 4, "256", 1)] if shape["b"] > 1 else []
    if shape["m"] <= 16:
        tiles = thin + medium + large
    elif shape["m"] < 256 or shape["b"] * shape["m"] * shape["n"] < hardware.cores * 256 * 128:
        tiles = medium + large + thin
    else:
        tiles = large + medium + thin
    return configs(
        _GEMM,
        *(
            (m, n, k, stages, warps, registers, "descriptors", group, 0, 1)
            for stages in (2, 3, 4, 1)
            for m, n, k, warps, registers, group in tiles + batched
        ),
        (64, 128, 32, 2, 16, "256", "pointers", 4, 0, 1),
        (32, 32, 32, 1, 4, "256", "pointers", 4, 0, 1),
    )


_FAMILIES = {
    "attention": (_ATTENTION, _attention_picks, footprint.attention),
    "decode": (_ATTENTION, _decode_picks, footprint.attention),
    "gemm": (_GEMM, _gemm_picks, footprint.gemm),
}
