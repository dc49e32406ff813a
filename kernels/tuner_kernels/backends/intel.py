"""Intel GPUs. Stages are a prefetch depth here and take no shared memory; registers are what runs out."""

import functools
import itertools

import torch
import triton

from tuner_kernels.backends import footprint
from tuner_kernels.backends.plan import Core, Plan, configs
from tuner_kernels.common.dtypes import itemsize
from tuner_kernels.common.operands import cdiv
from tuner_kernels.hardware import Hardware
from tuner_kernels.runtime import launch_options
from tuner_kernels.template import Config, Shape, Space

_ARCH_BY_ID_BYTE = {0x0B: "pvc", 0xE2: "bmg"}
_REGISTER_BYTES = 64
# From this length on, tiles of 256 queries win in the results that Intel has published for PVC.
_LONG_SEQUENCE = 4096

# Each plan fills in the device's own GRF modes.
_ATTENTION: Space = {
    "BLOCK_M": [8, 16, 32, 64, 128, 256],
    "BLOCK_N": [16, 32, 64, 128],
    "num_stages": [1, 2, 3, 4],
    "num_warps": [1, 2, 4, 8, 16, 32, 64],
    "grf_mode": [],
    "LOADS": ["pointers", "descriptors"],
    "PEEL": [0, 1],
}
_GEMM: Space = {
    "BLOCK_M": [8, 16, 32, 64, 128, 256],
    "BLOCK_N": [32, 64, 128, 256, 512, 1024],
    "BLOCK_K": [16, 32, 64, 128],
    "num_stages": [1, 2, 3, 4],
    "num_warps": [2, 4, 8, 16, 32, 64],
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
    largest = ("512",) if arch == "cri" and launch_options.version_of(triton.__version__) >= (3, 7, 2) else ()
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
    space, picks, tiles, may_be_default = _FAMILIES[family]

    def fits(config: Config, shape: Shape, hardware: Hardware) -> bool:
        # Only the hopeless is ruled out: some of Intel's own choices spill.
        return launch_options.allows(config, hardware) and _register_share(config, tiles(config, shape)) <= 2

    return Plan({**space, "grf_mode": hardware.grf_modes}, picks, fits, may_be_default=may_be_default)


def _register_share(config: Config, tiles: footprint.Footprint) -> float:
    """Return the share of a program's registers that its accumulators take."""
    return 4 * tiles.accumulators / (int(config["grf_mode"]) * _REGISTER_BYTES * config["num_warps"])


def _attention_picks(shape: Shape, hardware: Hardware) -> list[Config]:
    """Intel's published winners, Inductor's defaults, the rest of Intel's benchmark configs, then small tiles."""
    # BLOCK_M, BLOCK_N, stages, warps
    long, short = [(256, 64, 2, 16), (256, 32, 2, 16)], [(128, 64, 3, 8), (128, 32, 3, 16)]
    # Tags take registers too.
    tagged = shape.get("mask", "").startswith("tags")
    if shape["d"] > 64 or tagged:
        long, short = long[::-1], short[::-1]
    is_long = (shape["sq"] if "sq" in shape else shape.get("max", 0)) >= _LONG_SEQUENCE
    rows = long + short if is_long and not tagged else short + long
    rows += [(128, 64, 1, 16), (128, 64, 2, 16), (128, 16, 3, 16)]
    rows += itertools.product((128, 256), (32, 64), (2, 3, 4), (8, 16, 32))
    rows += [(64, 32, 3, 8), (64, 16, 3, 8), (32, 32, 3, 4), (32, 16, 3, 4), (16, 16, 3, 2)]
    rows += [(m, 16, 3, m // 4) for m in (128, 64, 32, 16)]
    return _fp32_attention_picks(shape) + configs(
        _ATTENTION,
        *((*row, "256", "descriptors", 1) for row in dict.fromkeys(rows)),
        (64, 32, 2, 8, "256", "pointers", 1),
        (16, 16, 1, 4, "256", "pointers", 1),
    )


def _decode_picks(shape: Shape, hardware: Hardware) -> list[Config]:
    """Configs of one or two warps, as Inductor uses for decoding."""
    m = 8 if shape["sq"] * shape["h"] <= 8 * shape["hkv"] else 16
    # BLOCK_N, stages, warps
    rows = [(n, stages, m // 8) for stages in (2, 1) for n in (64, 32, 16)] + [(16, 2, m // 4)]
    rows += [(n, stages, warps) for n in (64, 32) for stages in (1, 2) for warps in (1, 2)]
    return _fp32_attention_picks(shape) + configs(
        _ATTENTION,
        *((m, *row, "256", "descriptors", 1) for row in dict.fromkeys(rows)),
        (16, 32, 2, 2, "256", "pointers", 1),
        (16, 16, 1, 4, "256", "pointers", 1),
    )


def _fp32_attention_picks(shape: Shape) -> list[Config]:
    """fp32 dots run as unrolled FMAs, which spill unless each warp has about one row."""
    rows = [(16, 16, 1, 16, "256", loads, 1) for loads in ("descriptors", "pointers")]
    return configs(_ATTENTION, *rows) if shape["dtype"] == "fp32" else []


def _attention_may_be_default(config: Config, shape: Shape, hardware: Hardware) -> bool:
    tiles = footprint.attention(config, shape)
    # Each warp holds a whole tile of K, and then of V.
    fits_a_warp = tiles.stage_bytes <= int(config["grf_mode"]) * _REGISTER_BYTES or config["BLOCK_N"] == 16
    return _register_share(config, tiles) <= 0.5 and fits_a_warp


def _gemm_picks(shape: Shape, hardware: Hardware) -> list[Config]:
    """The configs of Intel's GEMM benchmarks and of Inductor, then some that need no alignment."""
    # BLOCK_M, BLOCK_N, BLOCK_K, warps, registers, GROUP_M
    large = [(256, 256, 32, 32, "256", 4), (256, 128, 32, 32, "256", 4), (256, 128, 32, 64, "128", 4)]
    medium = [(64, 128, 32, 32, "256", 4), (64, 64, 32, 8, "256", 4), (32, 64, 128, 2, "256", 4)]
    thin = [(8, 512, 64, 32, "256", 1), (8, 512, 64, 64, "128", 1), (8, 128, 64, 4, "256", 1)]
    thin += [(8, 64, 64, 4, "256", 1)]
    batched = [(128, 1024, 16, 32, "256", 4)] if shape["b"] > 1 else []
    if shape["m"] <= 16:
        tiles = thin + medium + large
    elif shape["m"] < 256 or shape["b"] * shape["m"] * shape["n"] < hardware.cores * 256 * 128:
        tiles = medium + large + thin
    else:
        tiles = large + medium + thin
    # fp32 dots run as unrolled FMAs, which spill on the tiles above.
    fp32 = [
        (8 if shape["m"] <= 16 else 64, 64, 16, 2, 16, "256", loads, 4, 0, 1) for loads in ("descriptors", "pointers")
    ]
    return configs(
        _GEMM,
        *(fp32 if shape["dtype"] == "fp32" else []),
        *(
            (
                m,
                n,
                max(k // 2, 16) if shape["dtype"] == "tf32" else k,
                stages,
                warps,
                registers,
                "descriptors",
                group,
                0,
                1,
            )
            for stages in (2, 3, 4, 1)
            for m, n, k, warps, registers, group in tiles + batched
        ),
        (64, 128, 32, 2, 16, "256", "pointers", 4, 0, 1),
        (32, 32, 32, 1, 4, "256", "pointers", 4, 0, 1),
    )


def _gemm_may_be_default(config: Config, shape: Shape, hardware: Hardware) -> bool:
    """A default has a tile for each core where it can, and hardly spills with Triton XPU 3.3."""
    m, n = config["BLOCK_M"], config["BLOCK_N"]
    if n > 64 and shape["b"] * cdiv(shape["m"], m) * cdiv(shape["n"], n) < hardware.cores:
        return False
    # Transposed, 8-bit and TF32 operands take more registers, and so does erf.
    plain_operands = itemsize(shape["dtype"]) == 2 and shape["layout"][0] == "n"
    if shape["act"] == "swiglu" and n > (128 if plain_operands else 64):
        return False
    share = _register_share(config, footprint.gemm(config, shape))
    return share <= (0.25 if shape["act"] == "gelu" or shape["dtype"] == "tf32" else 0.5)


_FAMILIES = {
    "attention": (_ATTENTION, _attention_picks, footprint.attention, _attention_may_be_default),
    "decode": (_ATTENTION, _decode_picks, footprint.attention, _attention_may_be_default),
    "gemm": (_GEMM, _gemm_picks, footprint.gemm, _gemm_may_be_default),
}
