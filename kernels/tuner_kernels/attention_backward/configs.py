"""The backward pass's configs: which are legal, a generic space, and each vendor's space and known good configs.

docs/training.md explains the knobs.
"""

from tuner_kernels.attention.configs import supports_load_style
from tuner_kernels.attention.shapes import head_blocks
from tuner_kernels.attention_backward import cost
from tuner_kernels.backends import BACKENDS
from tuner_kernels.common.configs import ConfigSet, KernelConfigs
from tuner_kernels.hardware import Hardware
from tuner_kernels.runtime.knob_rules import LOAD_STYLE, SWITCH, TILE_SIZE, KnobRules, oversized_tile, whole_numbers
from tuner_kernels.template import Config, Shape, Space

_MAX_SPLITS = 64
# The default splits a group's heads until the dK and dV kernel has this many tiles of 128 keys for each core. Under a
# triangular mask the tiles differ in length, and it takes more of them to even out.
_TILES_PER_CORE, _TRIANGULAR_TILES_PER_CORE = 1, 2


def _config(
    *,
    m: int,
    n: int,
    stages: int,
    warps: int,
    dq: tuple[int, int] | None = None,
    loads: str = "pointers",
    peel: int = 1,
    atomic: int = 0,
    maxnreg: int | None = None,
) -> Config:
    """Return a config whose dK and dV tiles have m queries and n keys. By default dQ's have n queries and m keys."""
    dq_m, dq_n = dq or (n, m)
    tiles = {"BLOCK_M": m, "BLOCK_N": n, "DQ_BLOCK_M": dq_m, "DQ_BLOCK_N": dq_n}
    options = {"num_stages": stages, "num_warps": warps, "maxnreg": maxnreg}
    return {**tiles, **options, "LOADS": loads, "PEEL": peel, "ATOMIC": atomic}


# The rules for every backend.

_TILES = ("BLOCK_M", "BLOCK_N"), ("DQ_BLOCK_M", "DQ_BLOCK_N")
_KNOB_RULES = KnobRules(
    dict.fromkeys((*_TILES[0], *_TILES[1]), TILE_SIZE)
    | {"LOADS": LOAD_STYLE, "PEEL": SWITCH, "ATOMIC": SWITCH, "SPLITS": whole_numbers(1, _MAX_SPLITS)},
    lambda config: oversized_tile(config, *_TILES),
)


def _supports(config: Config, shape: Shape, hardware: Hardware) -> bool:
    """Return whether the shape allows the load style, and dQ's tiles are worth searching beside the others."""
    m, n, dq_m, dq_n = (config[name] for tile in _TILES for name in tile)
    # The kernels share their warps, and dQ has one accumulator for their two, so its tile is the same or twice that.
    # With atomics it serves only deterministic calls, which a search does not time.
    sizes = [(n, m)] if config["ATOMIC"] else [(n, m), (2 * n, m), (n, 2 * m), (2 * n, 2 * m)]
    return (dq_m, dq_n) in sizes and supports_load_style(config, shape, hardware)


def _split_counts(shape: Shape, hardware: Hardware) -> Space:
    """Return the divisors of the group that are worth trying as SPLITS. The most promising comes first."""
    group = shape["h"] // shape["hkv"]
    divisors = [count for count in range(1, min(group, _MAX_SPLITS) + 1) if group % count == 0]
    wanted = hardware.cores * (_TRIANGULAR_TILES_PER_CORE if cost.is_triangular(shape) else _TILES_PER_CORE)
    tiles = cost.key_tiles(shape, 128) * shape["hkv"]
    enough = next((at for at, count in enumerate(divisors) if count * tiles >= wanted), len(divisors) - 1)
    return {"SPLITS": list(dict.fromkeys([*divisors[enough : enough + 3], divisors[max(enough - 1, 0)]]))}


def _fits(config: Config, shape: Shape, hardware: Hardware) -> bool:
    fits = BACKENDS[hardware.backend].fits
    return all(fits(loop.config(config), loop.tiles, shape["dtype"], hardware) for loop in cost.loops(config, shape))


def _head_width(shape: Shape) -> int:
    """Return the wider of the two head tiles, as 64, 128 or 256."""
    return max(*head_blocks(shape["d"], shape["dv"]), 64)


def _may_be_default(config: Config, shape: Shape, hardware: Hardware) -> bool:
    """Return whether the config is deterministic. Atomics run only where a search has found them faster."""
    return not config["ATOMIC"]


def _space(rows: list[int], columns: list[int], **others: list) -> Space:
    """Return a space in which a program keeps one of `rows`, and loops over tiles of one of `columns`."""
    tiles = {"BLOCK_M": columns, "BLOCK_N": rows, "DQ_BLOCK_M": rows, "DQ_BLOCK_N": columns}
    return {**tiles, "PEEL": [0, 1], "ATOMIC": [0, 1], **others}


# For any GPU without a set of its own, such as AMD's.
_GENERIC = ConfigSet(
    space=_space(
        rows=[16, 32, 64, 128],
        columns=[16, 32, 64],
        num_stages=[1, 2],
        num_warps=[4, 8],
        LOADS=["pointers", "descriptors"],
    ),
    picks=lambda shape, hardware: [
        _config(m=32, n=128 if _head_width(shape) <= 128 else 64, stages=1, warps=4),
        _config(m=16, n=16, stages=1, warps=4),
    ],
    fits=_fits,
)

# The interpreter's space reaches every code path of the kernels, with tiles for small shapes.
_INTERPRETER = ConfigSet(
    space=_space(
        rows=[16, 32, 64, 128],
        columns=[16, 32, 64],
        num_stages=[2],
        num_warps=[4],
        LOADS=["pointers", "descriptors", "tma"],
    ),
    picks=lambda shape, hardware: [_config(m=64, n=64, stages=2, warps=4, atomic=atomic) for atomic in (0, 1)],
)

# NVIDIA.

# By the width of a head's tile. They were chosen from Hopper's SASS, for main loops that spill little or nothing.
_NVIDIA_PICKS = {
    64: [
        _config(m=64, n=64, stages=3, warps=4, loads="tma", peel=0, maxnreg=168),
        _config(m=64, n=64, stages=2, warps=4, loads="tma", atomic=1, maxnreg=168),
        _config(m=64, n=64, stages=3, warps=4, loads="tma", maxnreg=168),
        _config(m=128, n=64, stages=2, warps=4, loads="tma"),
        _config(m=64, n=64, stages=3, warps=4, loads="tma", dq=(128, 64)),
        _config(m=64, n=128, stages=3, warps=8, loads="tma", atomic=1),
    ],
    128: [
        _config(m=64, n=64, stages=2, warps=4, loads="tma"),
        _config(m=64, n=128, stages=3, warps=8, loads="tma", atomic=1),
        _config(m=64, n=128, stages=3, warps=8, loads="tma"),
        _config(m=64, n=64, stages=2, warps=4, loads="tma", peel=0),
        _config(m=32, n=64, stages=4, warps=4, loads="tma"),
        _config(m=32, n=64, stages=3, warps=4, loads="tma", atomic=1),
        _config(m=64, n=128, stages=2, warps=8, loads="tma", peel=0, atomic=1),
    ],
    256: [
        _config(m=64, n=64, stages=2, warps=8, loads="tma", peel=0),
        _config(m=32, n=64, stages=3, warps=8, loads="tma", peel=0),
        _config(m=32, n=32, stages=2, warps=4, loads="tma", peel=0),
    ],
}
_NVIDIA_FALLBACKS = [
    _config(m=32, n=64, stages=2, warps=4),
    _config(m=32, n=32, stages=2, warps=4),
    _config(m=16, n=32, stages=2, warps=8),
    _config(m=16, n=16, stages=1, warps=8),
]


def _nvidia_picks(shape: Shape, hardware: Hardware) -> list[Config]:
    picks = _NVIDIA_PICKS[_head_width(shape)]
    if shape["softcap"] or shape.get("mask", "").startswith("tags"):
        # These take more registers, and spill under a limit.
        picks = [pick | {"maxnreg": None} for pick in picks]
    return picks + _NVIDIA_FALLBACKS


def _nvidia_prune(shape: Shape, hardware: Hardware) -> Space:
    """On Hopper, leave out pointers and the smallest tiles if the shape allows TMA and warp-group MMAs."""
    has_tma = supports_load_style({"LOADS": "tma"}, shape, hardware)
    if hardware.arch != "90" or not has_tma or shape["dtype"] == "fp32":
        return {}
    rows, columns = [64, 128] if _head_width(shape) <= 128 else [32, 64], [32, 64, 128]
    return {"BLOCK_M": columns, "BLOCK_N": rows, "DQ_BLOCK_M": rows, "DQ_BLOCK_N": columns, "LOADS": ["tma"]}


_NVIDIA = ConfigSet(
    space=_space(
        rows=[16, 32, 64, 128],
        columns=[16, 32, 64, 128],
        num_stages=[1, 2, 3, 4],
        num_warps=[4, 8],
        LOADS=["pointers", "tma"],
        # The register limit at which three programs of four warps share a multiprocessor.
        maxnreg=[168, None],
    ),
    picks=_nvidia_picks,
    fits=_fits,
    prune=_nvidia_prune,
    may_be_default=_may_be_default,
)

# Intel.

# By the width of a head's tile. Each warp has 8 keys, since it holds both of their gradients.
_INTEL_PICKS = {
    64: [_config(m=16, n=128, stages=2, warps=16, dq=(256, 16)), _config(m=32, n=128, stages=1, warps=16)],
    128: [_config(m=16, n=128, stages=1, warps=16), _config(m=16, n=256, stages=1, warps=32)],
    256: [_config(m=16, n=64, stages=1, warps=16), _config(m=16, n=128, stages=1, warps=16)],
}


def _intel_picks(shape: Shape, hardware: Hardware) -> list[Config]:
    """Return the configs that spill least, then those in the range of Intel's own benchmark, then fallbacks."""
    known = _INTEL_PICKS[_head_width(shape)]
    known = known + [_config(m=32, n=128, stages=stages, warps=warps) for warps in (16, 8) for stages in (2, 3)]
    picks = [pick | {"LOADS": "descriptors"} for pick in known]
    if shape["dtype"] == "fp32":
        # fp32 dots run as unrolled FMAs, which spill unless each warp has about one row.
        picks[:0] = [_config(m=16, n=16, stages=1, warps=16, loads=each) for each in ("descriptors", "pointers")]
    return [*picks, _config(m=16, n=64, stages=1, warps=8 if _head_width(shape) <= 128 else 16)]


def _intel_prune(shape: Shape, hardware: Hardware) -> Space:
    """Leave out pointers, which get no block loads, where 16-bit heads allow descriptors."""
    allowed = shape["dtype"] != "fp32" and supports_load_style({"LOADS": "descriptors"}, shape, hardware)
    return {"LOADS": ["descriptors"]} if allowed and hardware.descriptors else {}


_INTEL = ConfigSet(
    space=_space(
        rows=[16, 32, 64, 128, 256],
        columns=[16, 32, 64],
        num_stages=[1, 2, 3],
        num_warps=[2, 4, 8, 16, 32],
        grf_mode=["128", "256"],  # replaced by the device's own modes
        LOADS=["pointers", "descriptors"],
        ATOMIC=[0],
    ),
    picks=_intel_picks,
    prune=_intel_prune,
    fits=_fits,
)

CONFIGS = KernelConfigs(
    generic=_GENERIC,
    overrides={"cuda": _NVIDIA, "xpu": _INTEL, "cpu": _INTERPRETER},
    knob_rules=_KNOB_RULES,
    supports=_supports,
    cost=cost.clocks,
    shared_knobs=_split_counts,
)
