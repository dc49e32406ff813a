"""The GEMM's configs: which are legal, a generic search space, and the spaces and known good configs of each vendor.

docs/ops.md explains the knobs.
"""

from typing import Any

from tuner_kernels.backends import BACKENDS, intel, nvidia
from tuner_kernels.common.configs import ConfigSet, KernelConfigs
from tuner_kernels.common.dtypes import itemsize
from tuner_kernels.common.operands import block_loadable, cdiv
from tuner_kernels.gemm import cost, scales
from tuner_kernels.gemm.launch import TAIL, columns_per_output, extra_columns, m_subtiles
from tuner_kernels.hardware import Hardware
from tuner_kernels.runtime.knob_rules import (
    LOAD_STYLE,
    SWITCH,
    TILE_SIZE,
    KnobRules,
    Values,
    one_of,
    oversized_tile,
    whole_numbers,
)
from tuner_kernels.template import Config, Shape, Space, Value

_SPLIT_K_VALUES = (2, 3, 4, 8, 16, 32)
_MIN_K_PER_SPLIT = 64
_MAX_SPLIT_K_WAVES = 4
_LARGEST_TILE = 128 * 256
# The tail is split only where the output takes this many waves of the largest tile, and K is this long.
_TAIL_WAVES, _MIN_TAIL_K = (0.25, 8), 2048
# A search starts with this many splits of each kind, if the cost model puts them this close to the best pick.
_SPLIT_PICK_MARGIN, _SPLIT_PICKS = 1.1, 2


def _config(
    *,
    m: int,
    n: int,
    k: int,
    stages: int,
    warps: int,
    loads: str = "pointers",
    group_m: int = 4,
    persistent: int = 0,
    subtile: int = 1,
    **options: Value,
) -> Config:
    """Return a config. m, n and k are the tile sizes."""
    tiles = {"BLOCK_M": m, "BLOCK_N": n, "BLOCK_K": k, "num_stages": stages, "num_warps": warps}
    return {**tiles, "LOADS": loads, "GROUP_M": group_m, "PERSISTENT": persistent, "SUBTILE": subtile, **options}


# The rules for every backend.


def _conflict(config: Config) -> str | None:
    if "BLOCK_N" in config and config.get("SUBTILE", 1) > config["BLOCK_N"]:
        return f"SUBTILE is {config['SUBTILE']}: use at most BLOCK_N, which is {config['BLOCK_N']}"
    return oversized_tile(config, ("BLOCK_M", "BLOCK_N"), ("BLOCK_M", "BLOCK_K"), ("BLOCK_K", "BLOCK_N"))


_COUNT = whole_numbers(1)
_TILE_WIDTH = Values(
    lambda x: TILE_SIZE.accepts(x) or (_COUNT.accepts(x) and x % 16 == 0 and x <= 512 and x.bit_count() == 2),
    f"{TILE_SIZE.description}, or the sum of two from 16 to 256",
)
_KNOB_RULES = KnobRules(
    {
        "BLOCK_M": TILE_SIZE,
        "BLOCK_N": _TILE_WIDTH,
        "BLOCK_K": TILE_SIZE,
        "LOADS": LOAD_STYLE,
        "GROUP_M": _COUNT,
        "PERSISTENT": SWITCH,
        "SUBTILE": one_of(1, 2, 4),
        "SPLIT_K": Values(lambda x: x == TAIL or _COUNT.accepts(x), f"{_COUNT.description}, or {TAIL!r}"),
        "APPROX": SWITCH,
    },
    _conflict,
)


def _supports(config: Config, shape: Shape, hardware: Hardware) -> bool:
    return (
        config["BLOCK_K"] * itemsize(shape["dtype"]) >= 32
        and (shape["scales"] != "block" or config["BLOCK_K"] <= scales.BLOCK)
        and (config["LOADS"] == "pointers" or _allows_descriptors(config, shape))
        and (config["SPLIT_K"] == 1 or _allows_split_k(config, shape, hardware))
        and config["BLOCK_N"] >= 16 * config["SUBTILE"]
        and (not config.get("APPROX") or _allows_approx(shape))
        and (not extra_columns(config["BLOCK_N"]) or _allows_extra_columns(shape))
    )


def _allows_descriptors(config: Config, shape: Shape) -> bool:
    """Return whether each matrix's rows in memory, and a tile's, are a multiple of 16 bytes."""
    a_order, b_order = shape["layout"]
    m, n, k, size = shape["m"], shape["n"], shape["k"], itemsize(shape["dtype"])
    a_rows, a_cols = (k, m) if a_order == "t" else (m, k)
    b_rows, b_cols = (n, k) if b_order == "t" else (k, n)
    row_bytes = a_cols * size, b_cols * size, n * itemsize(shape["out"])
    if config["LOADS"] == "descriptors" and not all(map(block_loadable, (a_rows, b_rows, m), row_bytes, row_bytes)):
        return False
    return all(each % 16 == 0 for each in (*row_bytes, config["BLOCK_M" if a_order == "t" else "BLOCK_K"] * size))


def _allows_split_k(config: Config, shape: Shape, hardware: Hardware) -> bool:
    """Return whether every split has work, the splits make few waves, and APPROX, which would do nothing, is off."""
    if config["SPLIT_K"] == TAIL:
        return _allows_tail(shape)
    width = shape["n"] * columns_per_output(shape["act"])
    tiles = shape["b"] * cdiv(shape["m"], config["BLOCK_M"]) * cdiv(width, config["BLOCK_N"])
    return (
        config["SPLIT_K"] * config["BLOCK_K"] <= shape["k"]
        and config["SPLIT_K"] * tiles <= _MAX_SPLIT_K_WAVES * hardware.cores
        and not config.get("APPROX")
    )


def _allows_approx(shape: Shape) -> bool:
    """Return whether the activation may use the hardware's tanh. Its 11 good bits are enough only for bf16."""
    return shape["out"] == "bf16" and shape["act"] in ("gelu_tanh", "silu", "swiglu")


def _allows_extra_columns(shape: Shape) -> bool:
    """Return whether the kernel's second accumulator is free for a width that is not a power of two."""
    return shape["act"] != "swiglu" and shape["dtype"] != "fp8"


def _allows_tail(shape: Shape) -> bool:
    return shape["act"] != "swiglu" and shape["scales"] != "block"


def _split_k_knob(shape: Shape, hardware: Hardware) -> Space:
    """Return SPLIT_K's values. Splitting pays only where the output is too small for many waves."""
    elements = shape["b"] * max(shape["m"], 128) * shape["n"] * columns_per_output(shape["act"])
    limit = min(shape["k"] // _MIN_K_PER_SPLIT, 2 * hardware.cores * _LARGEST_TILE // elements)
    few_waves = _TAIL_WAVES[0] < elements / (hardware.cores * _LARGEST_TILE) < _TAIL_WAVES[1]
    tail = [TAIL] if few_waves and shape["k"] >= _MIN_TAIL_K and _allows_tail(shape) else []
    return {"SPLIT_K": [1, *(count for count in _SPLIT_K_VALUES if count <= limit), *tail]}


def _fits(config: Config, shape: Shape, hardware: Hardware) -> bool:
    return BACKENDS[hardware.backend].fits(config, cost.footprint(config, shape), shape["dtype"], hardware)


# For any GPU without a set of its own, such as AMD's.
_GENERIC = ConfigSet(
    space={
        "BLOCK_M": [16, 32, 64, 128, 256],
        "BLOCK_N": [32, 64, 128, 256],
        "BLOCK_K": [32, 64, 128],
        "num_stages": [1, 2],
        "num_warps": [4, 8],
        "LOADS": ["pointers", "descriptors"],
        "GROUP_M": [4, 8],
        "PERSISTENT": [0],
        "SUBTILE": [1],
    },
    picks=lambda shape, hardware: [
        _config(m=128, n=128, k=64, stages=2, warps=4),
        _config(m=32, n=32, k=32, stages=2, warps=4),
    ],
    fits=_fits,
)

# The interpreter's space reaches every code path of the kernel, with tiles for small shapes.
_INTERPRETER = ConfigSet(
    space={
        "BLOCK_M": [16, 32, 64, 128],
        "BLOCK_N": [32, 64, 128],
        "BLOCK_K": [32, 64, 128],
        "num_stages": [2],
        "num_warps": [4],
        "LOADS": ["pointers", "descriptors", "tma"],
        "GROUP_M": [1, 4],
        "PERSISTENT": [0, 1],
        "SUBTILE": [1, 2, 4],
    },
    picks=lambda shape, hardware: [_config(m=64, n=64, k=64, stages=2, warps=4)],
)

# NVIDIA.

_NVIDIA_SPACE: dict[str, list[Any]] = {
    "BLOCK_M": [16, 32, 64, 128, 256],
    "BLOCK_N": [16, 32, 64, 128, 144, 160, 192, 256],
    "BLOCK_K": [32, 64, 128, 256],
    "num_stages": [2, 3, 4, 5, 6, 7, 8, 9],
    "num_warps": [2, 4, 8],
    "LOADS": ["pointers", "tma"],
    "GROUP_M": [8, 16],
    "PERSISTENT": [0, 1, 2],
    "SUBTILE": [1, 2, 4],
    "APPROX": [0, 1],
}
# The winners on an H100, for 16-bit operands and one accumulator.
_H100_PICKS = [
    _config(m=128, n=256, k=64, stages=4, warps=8, loads="tma", persistent=1, subtile=2),
    _config(m=128, n=128, k=64, stages=3, warps=4, loads="tma", persistent=2, subtile=4),
    _config(m=128, n=128, k=64, stages=6, warps=4, loads="tma", persistent=1),
    _config(m=128, n=128, k=64, stages=7, warps=4, loads="tma"),
    _config(m=128, n=128, k=64, stages=3, warps=4, loads="tma"),
    _config(m=64, n=256, k=64, stages=5, warps=4, loads="tma"),
    _config(m=64, n=128, k=64, stages=9, warps=4, loads="tma"),
    _config(m=64, n=128, k=64, stages=4, warps=4, loads="tma"),
    _config(m=64, n=64, k=128, stages=6, warps=4, loads="tma"),
    _config(m=64, n=64, k=128, stages=3, warps=4),
    _config(m=64, n=32, k=128, stages=8, warps=4),
    _config(m=16, n=16, k=128, stages=8, warps=2),
    _config(m=16, n=32, k=256, stages=4, warps=4),
    _config(m=128, n=128, k=64, stages=3, warps=8),
    _config(m=64, n=64, k=64, stages=4, warps=4),
]
# These fill the last wave of some shapes better. With eight warps they were about 10% slower.
_H100_WIDTHS = [_config(m=128, n=n, k=64, stages=5, warps=4, loads="tma") for n in (144, 160, 192)]
# One is searched if the cost model puts it this close to the best of the large tiles above.
_WIDTH_MARGIN = 1.03
_OTHER_NVIDIA_PICKS = [_config(m=128, n=256, k=64, stages=3, warps=8), _config(m=128, n=128, k=32, stages=4, warps=4)]
_NVIDIA_FALLBACK = _config(m=64, n=64, k=32, stages=2, warps=4)


def _nvidia_picks(shape: Shape, hardware: Hardware) -> list[Config]:
    """Return the H100's winners, other cards' usual tiles and a fallback, and then the same with APPROX."""
    known = _H100_PICKS if hardware.arch == "90" else _H100_PICKS + _OTHER_NVIDIA_PICKS
    adapted = [_adapt_to_shape(pick, shape, hardware) for pick in known]
    picks = [pick | {"GROUP_M": 8, "APPROX": 0} for pick in (*adapted, _NVIDIA_FALLBACK)]
    picks += [pick | {"GROUP_M": 8, "APPROX": 1} for pick in adapted]
    pruned = _nvidia_prune(shape, hardware)
    return [pick for pick in picks if all(pick[name] in values for name, values in pruned.items())]


def _adapt_to_shape(pick: Config, shape: Shape, hardware: Hardware) -> Config:
    """Resize a pick for this shape's dtype and fusions, keeping its bytes per stage and its registers."""
    halve_n = shape["act"] == "swiglu" or (shape["dtype"] == "fp8" and pick["BLOCK_N"] > 128)
    block_n = max(pick["BLOCK_N"] // (2 if halve_n else 1), 16)
    block_k = pick["BLOCK_K"] * 2 // itemsize(shape["dtype"])
    short_of_smem = pick["PERSISTENT"] and (shape["residual"] or itemsize(shape["out"]) > 2)
    by_block = shape["scales"] == "block"
    if by_block and hardware.arch == "90" and shape["n"] % scales.BLOCK == 64:
        # A wider tile would not divide n, and so would load a scale for each column. That took twice the time.
        block_n = min(block_n, 64)
    # With block scales, every MMA has a temporary accumulator. Four warps have room for it only with Hopper's subtiles
    # along M, and one scale for all the columns.
    has_room = hardware.arch == "90" and shape["act"] != "swiglu" and shape["n"] % min(block_n, scales.BLOCK) == 0
    more_warps = by_block and pick["BLOCK_M"] >= 128 and not has_room
    return pick | {
        "num_warps": 8 if more_warps else pick["num_warps"],
        "BLOCK_N": block_n,
        "BLOCK_K": min(max(block_k, 32), scales.BLOCK if by_block else 256),
        # Hopper's fp8 tiles are already stored in two subtiles along M.
        "SUBTILE": 4 if short_of_smem else 1 if shape["dtype"] == "fp8" else pick["SUBTILE"],
    }


def _nvidia_prune(shape: Shape, hardware: Hardware) -> Space:
    """Leave out tiles that are too large or too small for the output, and knob values that would do nothing."""
    m, n = shape["m"], shape["n"]
    elements_per_core = shape["b"] * m * n / hardware.cores
    large = _has_large_output(shape, hardware)
    space: dict[str, list[Value]] = {
        name: [side for side in _NVIDIA_SPACE[name] if side >= 64 * large and (side <= 64 or side < 2 * size)]
        for name, size in (("BLOCK_M", m), ("BLOCK_N", n))
    }
    if large:
        space["num_warps"] = [4, 8]
    if m <= 1024:
        space["GROUP_M"] = [8]
    if m <= 32 or elements_per_core <= 64 * 128:
        space |= {"PERSISTENT": [0], "SUBTILE": [1]}
    if shape["scales"] == "block":
        # A persistent loop spills, and was 11% to 16% slower.
        space["PERSISTENT"] = [0]
    return space if _allows_approx(shape) else space | {"APPROX": [0]}


def _has_large_output(shape: Shape, hardware: Hardware) -> bool:
    """Return whether the output gives each core a tile of 64 x 64, for the tensor cores."""
    m, n = shape["m"], shape["n"]
    return shape["b"] * m * n / hardware.cores >= 64 * 64 and min(m, n) > 64 and shape["dtype"] != "fp32"


def _nvidia_prune_for_search(shape: Shape, hardware: Hardware) -> Space:
    """Prune as `_nvidia_prune` does, and keep at most one BLOCK_N that is not a power of two."""
    space, width = _nvidia_prune(shape, hardware), _best_width_between_powers(shape, hardware)
    return {**space, "BLOCK_N": [side for side in space["BLOCK_N"] if side == width or TILE_SIZE.accepts(side)]}


def _best_width_between_powers(shape: Shape, hardware: Hardware) -> int | None:
    """Return the best of the tile widths 144, 160 and 192, or None if the cost model prefers a power of two.

    A search tries only one, since each makes its space a third larger.
    """
    supported = hardware.arch == "90" and itemsize(shape["dtype"]) == 2 and _allows_extra_columns(shape)
    if not (supported and _has_large_output(shape, hardware)):
        return None

    def clocks(pick: Config) -> float:
        return min(cost.clocks(pick | {"SPLIT_K": each}, shape, hardware) for each in (1, TAIL))

    best = min(_H100_WIDTHS, key=clocks)
    return best["BLOCK_N"] if clocks(best) < _WIDTH_MARGIN * min(map(clocks, _H100_PICKS[:4])) else None


def _nvidia_fits(config: Config, shape: Shape, hardware: Hardware) -> bool:
    """Check the tiles' footprint, with the extra registers and shared memory that some dtypes need."""
    # In a persistent loop, ptxas serialises the MMAs of a tile's two accumulators.
    if extra_columns(config["BLOCK_N"]) and (config["PERSISTENT"] or config["SUBTILE"] > 1 or config["LOADS"] != "tma"):
        return False
    tiles = cost.footprint(config, shape, hardware.arch)
    if shape["scales"] == "block":
        # Each iteration's product is scaled before it is added. The fp32 scales are pipelined like the operands.
        m, n = config["BLOCK_M"], config["BLOCK_N"]
        subtiles = m_subtiles(config, "fp8", hardware.arch, block_scales=True, separate_up=shape["act"] == "swiglu")
        scale_bytes = 4 * (m + n * columns_per_output(shape["act"]))
        # Each thread holds the scales of a quarter of the columns.
        column_scales = scales.scale_columns(shape["n"], n) // 4 * 32 * config["num_warps"]
        live = m * n // subtiles + column_scales
        tiles = tiles._replace(stage_bytes=tiles.stage_bytes + scale_bytes, accumulators=tiles.accumulators + live)
    elif shape["dtype"] == "fp8" and hardware.arch == "90":
        # Each iteration's MMAs go to a temporary accumulator, which is then added to the fp32 one.
        temporary = min(config["BLOCK_M"], 16 * config["num_warps"]) * min(config["BLOCK_N"], 128)
        tiles = tiles._replace(accumulators=tiles.accumulators + temporary)
    # An operand that passes through registers, for an exp or a TF32 transpose, is written to shared memory again.
    a_order, b_order = shape["layout"] if shape["dtype"] == "tf32" else "nt"
    a_bytes = config["BLOCK_M"] * config["BLOCK_K"] * itemsize(shape["dtype"])
    extra = a_bytes * (a_order == "t" or shape["pre"] != "none") + (tiles.stage_bytes - a_bytes) * (b_order == "n")
    # Blackwell keeps two such copies.
    extra *= 2 if int(hardware.arch) >= 100 else 1
    return nvidia.fits(config, tiles._replace(resident_bytes=tiles.resident_bytes + extra), shape["dtype"], hardware)


_NVIDIA = ConfigSet(
    space=_NVIDIA_SPACE,
    picks=_nvidia_picks,
    fits=_nvidia_fits,
    prune=_nvidia_prune_for_search,
    # The approximate tanh is never a default, so it runs only where a search has checked its accuracy.
    may_be_default=lambda config, shape, hardware: not config["APPROX"],
    default_by_cost=True,
)

# Intel. These are the configs of its GEMM benchmarks and of Inductor.

_INTEL_LARGE = [
    _config(m=256, n=256, k=32, stages=2, warps=32),
    _config(m=256, n=128, k=32, stages=2, warps=32),
    _config(m=256, n=128, k=32, stages=2, warps=64, grf_mode="128"),
]
_INTEL_MEDIUM = [
    _config(m=64, n=128, k=32, stages=2, warps=32),
    _config(m=64, n=64, k=32, stages=2, warps=8),
    _config(m=32, n=64, k=128, stages=2, warps=2),
]
_INTEL_THIN = [
    _config(m=8, n=512, k=64, stages=2, warps=32, group_m=1),
    _config(m=8, n=512, k=64, stages=2, warps=64, group_m=1, grf_mode="128"),
    _config(m=8, n=128, k=64, stages=2, warps=4, group_m=1),
    _config(m=8, n=64, k=64, stages=2, warps=4, group_m=1),
]
_INTEL_BATCHED = _config(m=128, n=1024, k=16, stages=2, warps=32)
_INTEL_FALLBACKS = [_config(m=64, n=128, k=32, stages=2, warps=16), _config(m=32, n=32, k=32, stages=1, warps=4)]


def _intel_picks(shape: Shape, hardware: Hardware) -> list[Config]:
    """Return the known tiles with descriptors and each number of stages, then fallbacks that need no alignment."""
    if shape["m"] <= 16:
        known = _INTEL_THIN + _INTEL_MEDIUM + _INTEL_LARGE
    elif shape["m"] < 256 or shape["b"] * shape["m"] * shape["n"] < hardware.cores * 256 * 128:
        known = _INTEL_MEDIUM + _INTEL_LARGE + _INTEL_THIN
    else:
        known = _INTEL_LARGE + _INTEL_MEDIUM + _INTEL_THIN
    if shape["b"] > 1:
        known.append(_INTEL_BATCHED)
    if shape["dtype"] == "tf32":
        known = [pick | {"BLOCK_K": max(pick["BLOCK_K"] // 2, 16)} for pick in known]
    picks = [pick | {"num_stages": stages, "LOADS": "descriptors"} for stages in (2, 3, 4, 1) for pick in known]
    if shape["dtype"] == "fp32":
        # fp32 dots run as unrolled FMAs, which spill on the tiles above.
        m = 8 if shape["m"] <= 16 else 64
        picks[:0] = [_config(m=m, n=64, k=16, stages=2, warps=16, loads=each) for each in ("descriptors", "pointers")]
    return picks + _INTEL_FALLBACKS


def _intel_may_be_default(config: Config, shape: Shape, hardware: Hardware) -> bool:
    """Return whether a config gives each core a tile where it can, and hardly spills with Triton XPU 3.3."""
    m, n = config["BLOCK_M"], config["BLOCK_N"]
    if n > 64 and shape["b"] * cdiv(shape["m"], m) * cdiv(shape["n"], n) < hardware.cores:
        return False
    # Transposed, 8-bit and TF32 operands take more registers, and so do erf and block scales.
    plain_operands = itemsize(shape["dtype"]) == 2 and shape["layout"][0] == "n"
    if shape["act"] == "swiglu" and n > (128 if plain_operands else 64):
        return False
    pressure = intel.register_pressure(config, cost.footprint(config, shape))
    needs_more = shape["act"] == "gelu" or shape["dtype"] == "tf32"
    return pressure <= (0.125 if shape["scales"] == "block" else 0.25 if needs_more else 0.5)


_INTEL = ConfigSet(
    space={
        "BLOCK_M": [8, 16, 32, 64, 128, 256],
        "BLOCK_N": [32, 64, 128, 256, 512, 1024],
        "BLOCK_K": [16, 32, 64, 128],
        "num_stages": [1, 2, 3, 4],
        "num_warps": [2, 4, 8, 16, 32, 64],
        "grf_mode": ["128", "256"],  # replaced by the device's own modes
        "LOADS": ["pointers", "descriptors"],
        "GROUP_M": [1, 4, 8, 16],
        "PERSISTENT": [0],
        "SUBTILE": [1],
    },
    picks=_intel_picks,
    fits=_fits,
    may_be_default=_intel_may_be_default,
)


class _GemmConfigs(KernelConfigs):
    def picks(self, shape: Shape, hardware: Hardware) -> list[Config]:
        """Add the tile width and the splits that fill the last wave best. None of them is a default."""
        picks, space = super().picks(shape, hardware), self.space(shape, hardware)
        options = {"GROUP_M": 8, "APPROX": int(_allows_approx(shape)), "SPLIT_K": 1}
        widths = (picks[0] | pick | options for pick in _H100_WIDTHS if pick["BLOCK_N"] in space["BLOCK_N"])
        picks += [pick for pick in widths if self.legal(pick, shape, hardware)]
        _, *values = space["SPLIT_K"]
        if TAIL not in values:
            return picks

        def clocks(config: Config) -> float:
            return cost.clocks(config, shape, hardware)

        limit = _SPLIT_PICK_MARGIN * min(map(clocks, picks))

        def best(configs: list[Config]) -> list[Config]:
            close = (each for each in configs if clocks(each) < limit and self.legal(each, shape, hardware))
            return sorted(close, key=clocks)[:_SPLIT_PICKS]

        all_split = [pick | {"SPLIT_K": value} for pick in picks for value in values if value != TAIL]
        tail_split = [pick | {"SPLIT_K": TAIL} for pick in picks if cost.tail_split(pick, shape, hardware)[0]]
        return picks + best(all_split) + best(tail_split)


GEMM = _GemmConfigs(
    generic=_GENERIC,
    overrides={"cuda": _NVIDIA, "xpu": _INTEL, "cpu": _INTERPRETER},
    knob_rules=_KNOB_RULES,
    supports=_supports,
    cost=cost.clocks,
    shared_knobs=_split_k_knob,
)
