"""NVIDIA GPUs."""

from typing import Any

import torch

from tuner_kernels.backends import footprint, ptx
from tuner_kernels.backends.plan import Core, Plan, configs
from tuner_kernels.common.dtypes import itemsize
from tuner_kernels.hardware import Hardware
from tuner_kernels.template import Config, Shape, Space, Value

_ATTENTION: Space = {
    "BLOCK_M": [16, 32, 64, 128, 256],
    "BLOCK_N": [16, 32, 64, 128],
    "num_stages": [1, 2, 3, 4, 5],
    "num_warps": [4, 8],
    "LOADS": ["pointers", "tma"],
    "PEEL": [0, 1],
    # The most registers with which three, or four, programs of four warps share a multiprocessor.
    "maxnreg": [128, 168, None],
}
_DECODE: Space = {
    "BLOCK_M": [16, 32, 64],
    "BLOCK_N": [16, 32, 64, 128, 256],
    "num_stages": [1, 2, 3, 4, 5, 7, 9],
    "num_warps": [2, 4, 8],
    "LOADS": ["pointers", "tma"],
    "PEEL": [0, 1],
}
_GEMM: dict[str, list[Any]] = {
    "BLOCK_M": [16, 32, 64, 128, 256],
    "BLOCK_N": [16, 32, 64, 128, 256],
    "BLOCK_K": [32, 64, 128, 256],
    "num_stages": [2, 3, 4, 5, 6, 7, 8, 9],
    "num_warps": [2, 4, 8],
    "LOADS": ["pointers", "tma"],
    "GROUP_M": [8, 16],
    "PERSISTENT": [0, 1, 2],
    "SUBTILE": [1, 2, 4],
    "APPROX": [0, 1],
}

# A multiprocessor's 16-bit FLOPs and memory bytes in a clock, on the data centre cards and on the others.
_RATES = {"80": (2048, 12), "90": (4096, 16), "100": (8192, 28), "103": (8192, 28)}
_OTHER_RATES = 1024, 4


def describe(index: int) -> Hardware:
    card: Any = torch.cuda.get_device_properties(index)
    arch = f"{card.major}{card.minor}"
    shared = card.shared_memory_per_block_optin
    return Hardware("cuda", card.name, arch, card.multi_processor_count, shared, 32, descriptors=card.major >= 9)


def allows_tf32(hardware: Hardware) -> bool:
    return torch.backends.cuda.matmul.fp32_precision == "tf32"


def core(config: Config, hardware: Hardware) -> Core:
    flops, memory_bytes = _RATES.get(hardware.arch, _OTHER_RATES)
    modern = flops > 2048
    grouped = modern and config["BLOCK_M"] >= 64 and config["num_warps"] >= 4
    return Core(
        flops=flops / 2 if modern and not grouped else flops,
        memory_bytes=memory_bytes,
        lanes=32,
        team=4 if grouped else 1,
        buffers=max(config["num_stages"] - (not grouped), 1),
        registers=2**16,
        fewest_registers=32,
        most_registers=config.get("maxnreg") or 255,
    )


def plan(family: str, hardware: Hardware) -> Plan:
    return _PLANS[family]


def _fits(config: Config, shape: Shape, hardware: Hardware, tiles: footprint.Footprint) -> bool:
    hopper = int(hardware.arch) >= 90
    # Warp-group products read shared memory while the next load lands, so they keep one more buffer.
    asynchronous = hopper and config["BLOCK_M"] >= 64 and shape["dtype"] != "fp32"
    buffers = max(footprint.depth(config["num_stages"], shape) - (not asynchronous), 1)
    # fp32 products are unrolled into scalar FMAs, and large tiles of them compile for minutes.
    per_thread = 64 if shape["dtype"] == "fp32" else (config.get("maxnreg") or 232) - 32
    return (
        config["num_warps"] <= hardware.max_warps
        and buffers * tiles.stage_bytes + tiles.resident_bytes <= hardware.shared_bytes
        # Pointer loads are unrolled, and this many for each thread take ptxas half a minute.
        and (config["LOADS"] != "pointers" or tiles.stage_bytes <= 512 * 32 * config["num_warps"])
        and tiles.accumulators <= per_thread * 32 * config["num_warps"]
    )


def _deepened(picks: list[Config], shape: Shape) -> list[Config]:
    if not footprint.indirect(shape):
        return picks
    return [pick | {"num_stages": 2 * pick["num_stages"] - 1} for pick in picks]


def _attention_picks(shape: Shape, hardware: Hardware) -> list[Config]:
    narrow = [
        (64, 64, 2, 4, "tma", 1, 128),
        (64, 128, 2, 4, "tma", 1, 168),
        (64, 128, 2, 4, "tma", 0, 168),
        (64, 64, 3, 4, "pointers", 0, 128),
        (64, 64, 3, 4, "pointers", 1, 128),
        (64, 64, 2, 4, "tma", 0, 128),
        (128, 128, 3, 8, "pointers", 1, 128),
    ]
    wide = [
        (64, 64, 3, 4, "tma", 0, None),
        (128, 64, 2, 4, "tma", 0, None),
        (64, 128, 1, 4, "tma", 1, 168),
        (128, 128, 3, 8, "tma", 1, None),
        (64, 64, 3, 4, "tma", 1, None),
    ]
    thin = [(16, 64, 3, 4, "tma", 0, None), (16, 64, 3, 4, "pointers", 0, None)] * (shape.get("sq", 64) <= 16)
    picks = configs(
        _ATTENTION,
        *thin,
        *(narrow + wide if shape["d"] <= 64 else wide + narrow),
        (64, 64, 3, 4, "pointers", 1, None),
        (64, 32, 2, 4, "pointers", 1, None),
        (32, 32, 2, 4, "pointers", 1, None),
        (16, 16, 1, 4, "pointers", 1, None),
    )
    return _deepened(picks, shape)


def _decode_picks(shape: Shape, hardware: Hardware) -> list[Config]:
    m = 16 if shape["sq"] * shape["h"] <= 16 * shape["hkv"] else 64
    picks = configs(
        _DECODE,
        (m, 64, 3, 4, "pointers", 0),
        (m, 64, 3, 4, "tma", 0),
        (m, 128, 3, 4, "pointers", 0),
        (m, 32, 4, 2, "pointers", 0),
        (m, 64, 5, 4, "pointers", 0),
        (m, 64, 2, 2, "pointers", 0),
        (16, 16, 1, 4, "pointers", 0),
    )
    return _deepened(picks, shape)


def _gemm_narrowed(shape: Shape, hardware: Hardware) -> Space:
    """Leaves out tiles that the output cannot fill or that are too small to feed, and knobs that would do nothing."""
    m, n = shape["m"], shape["n"]
    share = shape["b"] * m * n / hardware.cores  # of the output, for each core
    large = share >= 64 * 64 and min(m, n) > 64 and shape["dtype"] != "fp32"
    space: dict[str, list[Value]] = {
        name: [side for side in _GEMM[name] if side >= 64 * large and (side <= 64 or side < 2 * size)]
        for name, size in (("BLOCK_M", m), ("BLOCK_N", n))
    }
    if large:
        space["num_warps"] = [4, 8]
    if m <= 1024:
        space["GROUP_M"] = [8]
    if m <= 32 or share <= 64 * 128:
        space |= {"PERSISTENT": [0], "SUBTILE": [1]}
    return space if footprint.approximable(shape) else space | {"APPROX": [0]}


def _gemm_picks(shape: Shape, hardware: Hardware) -> list[Config]:
    """Winners on an H100, other cards' usual tiles, one that fits anywhere, then each with the approximate tanh."""
    rows = [
        (128, 256, 64, 4, 8, "tma", 8, 1, 2),
        (128, 128, 64, 3, 4, "tma", 8, 2, 4),
        (128, 128, 64, 6, 4, "tma", 8, 1, 1),
        (128, 128, 64, 7, 4, "tma", 8, 0, 1),
        (128, 128, 64, 3, 4, "tma", 8, 0, 1),
        (64, 256, 64, 5, 4, "tma", 8, 0, 1),
        (64, 128, 64, 9, 4, "tma", 8, 0, 1),
        (64, 128, 64, 4, 4, "tma", 8, 0, 1),
        (64, 64, 128, 6, 4, "tma", 8, 0, 1),
        (64, 64, 128, 3, 4, "pointers", 8, 0, 1),
        (64, 32, 128, 8, 4, "pointers", 8, 0, 1),
        (16, 16, 128, 8, 2, "pointers", 8, 0, 1),
        (16, 32, 256, 4, 4, "pointers", 8, 0, 1),
        (128, 128, 64, 3, 8, "pointers", 8, 0, 1),
        (64, 64, 64, 4, 4, "pointers", 8, 0, 1),
    ]
    if hardware.arch != "90":
        rows += [(128, 256, 64, 3, 8, "pointers", 8, 0, 1), (128, 128, 32, 4, 4, "pointers", 8, 0, 1)]
    exact = [_adapted(pick, shape) for pick in configs(_GEMM, *((*row, 0) for row in rows))]
    exact += configs(_GEMM, (64, 64, 32, 2, 4, "pointers", 8, 0, 1, 0))
    space = _gemm_narrowed(shape, hardware)
    picks = exact + [pick | {"APPROX": 1} for pick in exact[:-1]]
    return [pick for pick in picks if all(pick[name] in values for name, values in space.items())]


def _adapted(pick: Config, shape: Shape) -> Config:
    """A pick for 16-bit operands and one accumulator, with the same bytes in a stage and the same registers."""
    narrower = 2 if shape["act"] == "swiglu" or (shape["dtype"] == "fp8" and pick["BLOCK_N"] > 128) else 1
    depth = pick["BLOCK_K"] * 2 // itemsize(shape["dtype"])
    crowded = pick["PERSISTENT"] and (shape["residual"] or itemsize(shape["out"]) > 2)
    return pick | {
        "BLOCK_N": max(pick["BLOCK_N"] // narrower, 16),
        "BLOCK_K": min(max(depth, 32), 256),
        # Hopper's fp8 tiles are finished in two bands already.
        "SUBTILE": 4 if crowded else 1 if shape["dtype"] == "fp8" else pick["SUBTILE"],
    }


def _attention_fits(config: Config, shape: Shape, hardware: Hardware) -> bool:
    return _fits(config, shape, hardware, footprint.attention(config, shape))


def _gemm_fits(config: Config, shape: Shape, hardware: Hardware) -> bool:
    tiles = footprint.gemm(config, shape, ptx.bands(config, shape["dtype"], hardware.arch))
    if shape["dtype"] == "fp8" and hardware.arch == "90":
        # Each step's products gather in an accumulator of their own before they join the sum.
        gathered = min(config["BLOCK_M"], 16 * config["num_warps"]) * min(config["BLOCK_N"], 128)
        tiles = tiles._replace(accumulators=tiles.accumulators + gathered)
    # An operand that an exp or TF32's transposition takes through registers is staged again: twice on Blackwell.
    a_order, b_order = shape["layout"] if shape["dtype"] == "tf32" else "nt"
    a_bytes = config["BLOCK_M"] * config["BLOCK_K"] * itemsize(shape["dtype"])
    again = a_bytes * (a_order == "t" or shape["pre"] != "none") + (tiles.stage_bytes - a_bytes) * (b_order == "n")
    again *= 2 if int(hardware.arch) >= 100 else 1
    return _fits(config, shape, hardware, tiles._replace(resident_bytes=tiles.resident_bytes + again))


_PLANS = {
    "attention": Plan(_ATTENTION, _attention_picks, _attention_fits),
    "decode": Plan(_DECODE, _decode_picks, _attention_fits),
    # The approximate tanh is never the default, so it runs only where a search has checked it.
    "gemm": Plan(
        _GEMM, _gemm_picks, _gemm_fits, _gemm_narrowed, lambda pick, *_: not pick["APPROX"], default_by_cost=True
    ),
}
