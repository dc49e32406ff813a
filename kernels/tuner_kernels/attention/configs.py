"""Attention's configs: which are legal, a generic search space, and the spaces and known good configs of each vendor.

The dense, varlen and sparse templates share the prefill configs, and decoding has its own. docs/ops.md explains the
knobs.
"""

import dataclasses
import itertools

from tuner_kernels.attention import cost, warp_specialized
from tuner_kernels.attention.launch import MAX_SPLITS
from tuner_kernels.attention.shapes import head_blocks, query_dtype
from tuner_kernels.backends import BACKENDS, intel, nvidia
from tuner_kernels.common.configs import ConfigSet, KernelConfigs
from tuner_kernels.common.dtypes import itemsize
from tuner_kernels.common.operands import cdiv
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
from tuner_kernels.template import Config, Shape, Space

_MIN_KEYS_PER_SPLIT = 64
_SPLITS = whole_numbers(1, MAX_SPLITS)


def _config(
    *, m: int, n: int, stages: int, warps: int, loads: str = "pointers", peel: int = 1, maxnreg: int | None = None
) -> Config:
    """Return a config with tiles of m queries and n keys. `maxnreg` is dropped where the space does not have it."""
    tiles = {"BLOCK_M": m, "BLOCK_N": n, "num_stages": stages, "num_warps": warps}
    return {**tiles, "LOADS": loads, "PEEL": peel, "maxnreg": maxnreg}


# The rules for every backend.


def _knob_rules(**host_knobs: Values) -> KnobRules:
    knobs = {"BLOCK_M": TILE_SIZE, "BLOCK_N": TILE_SIZE, "LOADS": LOAD_STYLE, "PEEL": SWITCH}
    return KnobRules(knobs | host_knobs, lambda config: oversized_tile(config, ("BLOCK_M", "BLOCK_N")))


def supports_load_style(config: Config, shape: Shape, hardware: Hardware) -> bool:
    """Return whether the shape allows the config's load style.

    Descriptors need rows that are a multiple of 16 bytes. A paged cache allows no TMA, and no tile across two pages.
    """
    if config["LOADS"] == "pointers":
        return True
    if shape.get("page") and (config["LOADS"] == "tma" or shape["page"] % config["BLOCK_N"]):
        return False
    return all(shape.get(name, 0) * itemsize(shape["dtype"]) % 16 == 0 for name in ("d", "dv"))


def _dense_supports(config: Config, shape: Shape, hardware: Hardware) -> bool:
    if config.get("WARP_SPECIALIZE"):
        fixed = warp_specialized.fixed_knobs(config["CONSUMERS"])
        return fixed.items() <= config.items() and _has_warp_specialized_kernel(shape, hardware)
    # The portable kernel ignores the other kernel's knobs, so only one value of each is worth searching.
    for name, value in warp_specialized.KNOBS_WHEN_OFF.items():
        if config.get(name, value) != value:
            return False
    return supports_load_style(config, shape, hardware)


def _varlen_supports(config: Config, shape: Shape, hardware: Hardware) -> bool:
    # The tag mask's kernel ignores PEEL, so only one of its values is worth searching.
    return _dense_supports(config, shape, hardware) and (config["PEEL"] or not shape["mask"].startswith("tags"))


def _sparse_supports(config: Config, shape: Shape, hardware: Hardware) -> bool:
    tiles_divide_block = all(shape["block"] % config[name] == 0 for name in ("BLOCK_M", "BLOCK_N"))
    return tiles_divide_block and supports_load_style(config, shape, hardware)


def _decode_knobs(shape: Shape, hardware: Hardware) -> Space:
    group = shape["h"] // shape["hkv"]
    programs = shape["b"] * shape["hkv"] * cdiv(shape["sq"] * group, 64)
    keys = min(shape["window"] or shape["sk"], shape["sk"])
    # Intel's decode configs have one or two warps, and an Xe core runs 32 warps, so it needs several programs.
    programs_per_core = 8 if hardware.backend == "xpu" else 1
    return {"PACK": [1, 0] if group > 1 else [1], "SPLITS": _split_counts(programs, keys, hardware, programs_per_core)}


def _sparse_knobs(shape: Shape, hardware: Hardware) -> Space:
    programs = shape["b"] * shape["h"] * cdiv(shape["sq"], shape["block"])
    return {"SPLITS": _split_counts(programs, int(shape["sk"] * shape["density"]), hardware)}


def _split_counts(programs: int, keys: int, hardware: Hardware, programs_per_core: int = 1) -> list[int]:
    """Return split counts that fill the device with a whole number of waves. The most promising comes first."""
    limit = min(max(keys // _MIN_KEYS_PER_SPLIT, 1), MAX_SPLITS)
    counts = [waves * programs_per_core * hardware.cores // programs for waves in (2, 1, 3, 4, 6, 8)] + [1]
    return list(dict.fromkeys(min(max(count, 1), limit) for count in counts))


def _fits(config: Config, shape: Shape, hardware: Hardware) -> bool:
    return BACKENDS[hardware.backend].fits(config, cost.footprint(config, shape), query_dtype(shape), hardware)


# For any GPU without sets of its own, such as AMD's.
_GENERIC_PREFILL = ConfigSet(
    space={
        "BLOCK_M": [16, 32, 64, 128, 256],
        "BLOCK_N": [16, 32, 64, 128],
        "num_stages": [1, 2],
        "num_warps": [2, 4, 8],
        "LOADS": ["pointers", "descriptors"],
        "PEEL": [0, 1],
    },
    picks=lambda shape, hardware: [_config(m=128, n=64, stages=1, warps=4), _config(m=16, n=16, stages=1, warps=4)],
    fits=_fits,
)
_GENERIC_DECODE = dataclasses.replace(
    _GENERIC_PREFILL,
    picks=lambda shape, hardware: [
        _config(m=16, n=64, stages=2, warps=4, peel=0),
        _config(m=16, n=16, stages=1, warps=4, peel=0),
    ],
)

# The interpreter's space reaches every code path of the kernels, with tiles for small shapes.
_INTERPRETER = ConfigSet(
    space={
        "BLOCK_M": [16, 32, 64, 128],
        "BLOCK_N": [16, 32, 64, 128],
        "num_stages": [2],
        "num_warps": [4],
        "LOADS": ["pointers", "descriptors", "tma"],
        "PEEL": [0, 1],
    },
    picks=lambda shape, hardware: [_config(m=side, n=side, stages=2, warps=4) for side in (64, 32, 16)],
)

# NVIDIA.

_NVIDIA_SMALL_HEAD = [
    _config(m=64, n=64, stages=2, warps=4, loads="tma", maxnreg=128),
    _config(m=64, n=128, stages=2, warps=4, loads="tma", maxnreg=168),
    _config(m=64, n=128, stages=2, warps=4, loads="tma", peel=0, maxnreg=168),
    _config(m=64, n=64, stages=3, warps=4, peel=0, maxnreg=128),
    _config(m=64, n=64, stages=3, warps=4, maxnreg=128),
    _config(m=64, n=64, stages=2, warps=4, loads="tma", peel=0, maxnreg=128),
    _config(m=128, n=128, stages=3, warps=8, maxnreg=128),
]
_NVIDIA_LARGE_HEAD = [
    _config(m=64, n=64, stages=3, warps=4, loads="tma", peel=0),
    _config(m=128, n=64, stages=2, warps=4, loads="tma", peel=0),
    _config(m=64, n=128, stages=1, warps=4, loads="tma", maxnreg=168),
    _config(m=128, n=128, stages=3, warps=8, loads="tma"),
    _config(m=64, n=64, stages=3, warps=4, loads="tma"),
]
# A paged cache allows no TMA, and with large heads the other pointer configs spill in their main loop.
_NVIDIA_PAGED_LARGE_HEAD = [
    _config(m=128, n=64, stages=3, warps=8, peel=0),
    _config(m=64, n=64, stages=3, warps=4, peel=0),
    _config(m=128, n=32, stages=3, warps=8, peel=0),
]
_NVIDIA_FEW_QUERIES = [
    _config(m=16, n=64, stages=3, warps=4, loads="tma", peel=0),
    _config(m=16, n=64, stages=3, warps=4, peel=0),
]
_NVIDIA_FALLBACKS = [
    _config(m=64, n=64, stages=3, warps=4),
    _config(m=64, n=32, stages=2, warps=4),
    _config(m=32, n=32, stages=2, warps=4),
    _config(m=16, n=16, stages=1, warps=4),
]


def _nvidia_prefill_picks(shape: Shape, hardware: Hardware) -> list[Config]:
    picks = _NVIDIA_SMALL_HEAD + _NVIDIA_LARGE_HEAD if shape["d"] <= 64 else _NVIDIA_LARGE_HEAD + _NVIDIA_SMALL_HEAD
    if shape.get("page") and shape["d"] > 64:
        picks = _NVIDIA_PAGED_LARGE_HEAD[:: -1 if shape["d"] > 128 else 1] + picks
    if shape.get("sq", 64) <= 16:
        picks = _NVIDIA_FEW_QUERIES + picks
    return _add_address_stages(picks + _NVIDIA_FALLBACKS, shape)


def _nvidia_decode_picks(shape: Shape, hardware: Hardware) -> list[Config]:
    m = 16 if shape["sq"] * shape["h"] <= 16 * shape["hkv"] else 64
    picks = [
        _config(m=m, n=64, stages=3, warps=4, peel=0),
        _config(m=m, n=64, stages=3, warps=4, loads="tma", peel=0),
        _config(m=m, n=128, stages=3, warps=4, peel=0),
        _config(m=m, n=32, stages=4, warps=2, peel=0),
        _config(m=m, n=64, stages=5, warps=4, peel=0),
        _config(m=m, n=64, stages=2, warps=2, peel=0),
        _config(m=16, n=16, stages=1, warps=4, peel=0),
    ]
    if shape["dtype"] == "fp8" and m == 16 and shape["d"] <= 128:
        # An fp8 key is half the size, so twice the BLOCK_N loads as many bytes in each iteration as bf16 does.
        picks.insert(0, _config(m=m, n=128, stages=2, warps=4, peel=0))
    return _add_address_stages(picks, shape)


def _add_address_stages(picks: list[Config], shape: Shape) -> list[Config]:
    """Add the pipeline stages that indirect loads spend on addresses, so that as many stages hold keys as before."""
    if not cost.has_indirect_loads(shape):
        return picks
    return [pick | {"num_stages": 2 * pick["num_stages"] - 1} for pick in picks]


def _nvidia_fits(config: Config, shape: Shape, hardware: Hardware) -> bool:
    # Key tiles are the inner dimension of the second dot, for which Triton has a minimum.
    if config["BLOCK_N"] * itemsize(query_dtype(shape)) < 32:
        return False
    tiles = cost.footprint(config, shape)
    return nvidia.fits(cost.with_effective_stages(config, shape), tiles, query_dtype(shape), hardware)


_NVIDIA_PREFILL = ConfigSet(
    space={
        "BLOCK_M": [16, 32, 64, 128, 256],
        "BLOCK_N": [16, 32, 64, 128],
        "num_stages": [1, 2, 3, 4, 5],
        "num_warps": [4, 8],
        "LOADS": ["pointers", "tma"],
        "PEEL": [0, 1],
        # The register limits at which four, or three, programs of four warps share a multiprocessor.
        "maxnreg": [128, 168, None],
    },
    picks=_nvidia_prefill_picks,
    fits=_nvidia_fits,
)
_NVIDIA_DECODE = ConfigSet(
    space={
        "BLOCK_M": [16, 32, 64],
        "BLOCK_N": [16, 32, 64, 128, 256],
        "num_stages": [1, 2, 3, 4, 5, 7, 9],
        "num_warps": [2, 4, 8],
        "LOADS": ["pointers", "tma"],
        "PEEL": [0, 1],
    },
    picks=_nvidia_decode_picks,
    fits=_nvidia_fits,
)

# NVIDIA's Hopper, where `attn` and `attn-varlen` also have a warp-specialised kernel.

# By the width of a head's tile: the (BLOCK_N, num_stages, CONSUMERS) to try first.
_WARP_SPECIALIZED_TILES = {64: [(128, 3, 3), (128, 3, 2)], 128: [(128, 2, 2), (64, 4, 2)], 256: [(64, 2, 2)]}
# Of each consumer's thread, for addresses, masks and the softmax's state.
_CONSUMER_OVERHEAD_REGS = 32


def _has_warp_specialized_kernel(shape: Shape, hardware: Hardware) -> bool:
    """Return whether the kernel covers this shape. No size decides it, so nearby shapes have the same knobs."""
    return (
        (hardware.backend, hardware.arch) == ("cuda", "90")
        and not (shape.get("page") or shape.get("mask", "").startswith("tags"))
        and warp_specialized.supports_heads(shape["d"], shape["dv"], itemsize(shape["dtype"]))
    )


def _warp_specialized_knobs(shape: Shape, hardware: Hardware) -> Space:
    if not _has_warp_specialized_kernel(shape, hardware):
        return {}
    return {"WARP_SPECIALIZE": [0, 1], "CONSUMERS": [2, 3], "PERSISTENT": [0, 1], "L2_MIB": [16, 40, 128]}


def _hopper_picks(shape: Shape, hardware: Hardware) -> list[Config]:
    portable = _nvidia_prefill_picks(shape, hardware)
    if not _has_warp_specialized_kernel(shape, hardware) or shape.get("sq", 64) <= 16:
        return portable
    # The tile orders share one binary, so they cost no further compile.
    specialized = [
        warp_specialized.fixed_knobs(consumers)
        | {"BLOCK_N": n, "num_stages": stages, "WARP_SPECIALIZE": 1, "CONSUMERS": consumers}
        | {"PERSISTENT": persistent, "L2_MIB": l2_mib}
        for persistent, l2_mib in ((1, 16), (0, 16), (1, 40))
        for n, stages, consumers in _WARP_SPECIALIZED_TILES[head_blocks(shape["d"], shape["dv"])[0]]
    ]
    return specialized + portable


def _hopper_fits(config: Config, shape: Shape, hardware: Hardware) -> bool:
    if not config.get("WARP_SPECIALIZE"):
        return _nvidia_fits(config, shape, hardware)
    n, block_d = config["BLOCK_N"], head_blocks(shape["d"], shape["dv"])[0]
    # A thread holds half a row each of the scores, the output, and the previous tile's 16-bit probabilities.
    regs = n // 2 + block_d // 2 + n // 4 + _CONSUMER_OVERHEAD_REGS
    return (
        n >= 64
        and config["num_stages"] >= 2
        and regs <= warp_specialized.REGISTERS[config["CONSUMERS"]].consumer
        and warp_specialized.query_stages(config, block_d) > 0
    )


_NVIDIA_DENSE = dataclasses.replace(
    _NVIDIA_PREFILL,
    picks=_hopper_picks,
    fits=_hopper_fits,
    may_be_default=lambda config, shape, hardware: not config.get("WARP_SPECIALIZE"),
)

# Intel.

# From this length on, tiles of 256 queries win in the results that Intel has published for PVC.
_INTEL_LONG_SEQUENCE = 4096


def _intel_prefill_picks(shape: Shape, hardware: Hardware) -> list[Config]:
    """Return Intel's published winners, Inductor's defaults, Intel's other benchmark configs, then small tiles."""
    long = [_config(m=256, n=64, stages=2, warps=16), _config(m=256, n=32, stages=2, warps=16)]
    short = [_config(m=128, n=64, stages=3, warps=8), _config(m=128, n=32, stages=3, warps=16)]
    # Large heads and tags both need more registers, so the narrower key tiles come first.
    tagged = shape.get("mask", "").startswith("tags")
    if shape["d"] > 64 or tagged:
        long, short = long[::-1], short[::-1]
    length = shape["sq"] if "sq" in shape else shape.get("max", 0)
    picks = long + short if length >= _INTEL_LONG_SEQUENCE and not tagged else short + long
    picks += [
        _config(m=128, n=64, stages=1, warps=16),
        _config(m=128, n=64, stages=2, warps=16),
        _config(m=128, n=16, stages=3, warps=16),
    ]
    picks += [
        _config(m=m, n=n, stages=stages, warps=warps)
        for m, n, stages, warps in itertools.product((128, 256), (32, 64), (2, 3, 4), (8, 16, 32))
    ]
    picks += [_config(m=m, n=n, stages=3, warps=m // 8) for m in (64, 32) for n in (32, 16)]
    picks += [_config(m=16, n=16, stages=3, warps=2)]
    picks += [_config(m=m, n=16, stages=3, warps=m // 4) for m in (128, 64, 32, 16)]
    return _intel_picks(shape, picks, first_fallback=_config(m=64, n=32, stages=2, warps=8))


def _intel_decode_picks(shape: Shape, hardware: Hardware) -> list[Config]:
    """Return configs of one or two warps, as Inductor uses for decoding."""
    m = 8 if shape["sq"] * shape["h"] <= 8 * shape["hkv"] else 16
    widths = (64, 32, 16)
    if shape["sq"] > 1 and shape["h"] > shape["hkv"]:
        # Several tokens of grouped heads are gathered with pointers. That takes registers, so wide key tiles spill.
        widths = (16, 32, 64) if shape["d"] > 64 else (32, 16, 64)
    picks = [_config(m=m, n=n, stages=stages, warps=m // 8) for stages in (2, 1) for n in widths]
    picks += [_config(m=m, n=16, stages=2, warps=m // 4)]
    picks += [
        _config(m=m, n=n, stages=stages, warps=warps)
        for n, stages, warps in itertools.product((64, 32), (1, 2), (1, 2))
    ]
    return _intel_picks(shape, picks, first_fallback=_config(m=16, n=32, stages=2, warps=2))


def _intel_picks(shape: Shape, known: list[Config], first_fallback: Config) -> list[Config]:
    """Return the known configs with descriptors and without repeats, then fallbacks that need no alignment."""
    distinct = {tuple(pick.values()): pick for pick in known}.values()
    picks = [pick | {"LOADS": "descriptors"} for pick in distinct]
    if shape["dtype"] == "fp32":
        # fp32 dots run as unrolled FMAs, which spill unless each warp has about one row.
        picks[:0] = [_config(m=16, n=16, stages=1, warps=16, loads=each) for each in ("descriptors", "pointers")]
    return [*picks, first_fallback, _config(m=16, n=16, stages=1, warps=4)]


def _intel_may_be_default(config: Config, shape: Shape, hardware: Hardware) -> bool:
    """Return whether the accumulators take at most half of the registers, and a warp can hold a tile of K and V."""
    tiles = cost.footprint(config, shape)
    # fp8 is converted in software, which takes so many registers that all but the narrowest key tiles spill.
    kv_fit_a_warp = tiles.stage_bytes <= intel.register_bytes_per_warp(config) and shape["dtype"] != "fp8"
    return intel.register_pressure(config, tiles) <= 0.5 and (kv_fit_a_warp or config["BLOCK_N"] == 16)


_INTEL_PREFILL = ConfigSet(
    space={
        "BLOCK_M": [8, 16, 32, 64, 128, 256],
        "BLOCK_N": [16, 32, 64, 128],
        "num_stages": [1, 2, 3, 4],
        "num_warps": [1, 2, 4, 8, 16, 32, 64],
        "grf_mode": ["128", "256"],  # replaced by the device's own modes
        "LOADS": ["pointers", "descriptors"],
        "PEEL": [0, 1],
    },
    picks=_intel_prefill_picks,
    fits=_fits,
    may_be_default=_intel_may_be_default,
)
_INTEL_DECODE = dataclasses.replace(_INTEL_PREFILL, picks=_intel_decode_picks)

# Each template's configs.

DENSE = KernelConfigs(
    generic=_GENERIC_PREFILL,
    overrides={"cuda": _NVIDIA_DENSE, "xpu": _INTEL_PREFILL, "cpu": _INTERPRETER},
    knob_rules=dataclasses.replace(
        _knob_rules(WARP_SPECIALIZE=SWITCH, CONSUMERS=one_of(2, 3), PERSISTENT=SWITCH, L2_MIB=whole_numbers(1, 1024)),
        experimental=("WARP_SPECIALIZE",),
    ),
    supports=_dense_supports,
    cost=cost.dense,
    shared_knobs=_warp_specialized_knobs,
)
VARLEN = dataclasses.replace(DENSE, supports=_varlen_supports, cost=cost.varlen)
SPARSE = KernelConfigs(
    generic=_GENERIC_PREFILL,
    overrides={"cuda": _NVIDIA_PREFILL, "xpu": _INTEL_PREFILL, "cpu": _INTERPRETER},
    knob_rules=_knob_rules(SPLITS=_SPLITS),
    supports=_sparse_supports,
    cost=cost.sparse,
    shared_knobs=_sparse_knobs,
)
DECODE = KernelConfigs(
    generic=_GENERIC_DECODE,
    overrides={"cuda": _NVIDIA_DECODE, "xpu": _INTEL_DECODE, "cpu": _INTERPRETER},
    knob_rules=_knob_rules(PACK=SWITCH, SPLITS=_SPLITS),
    supports=supports_load_style,
    cost=cost.decode,
    shared_knobs=_decode_knobs,
)
