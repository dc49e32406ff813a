"""The configs of the grouped GEMM on each backend. A layer's config is a pair of them, one for each product.

The best tiles follow the rows that an expert gets, so each backend has a space for each range of those. That keeps the
pairs few enough to list. docs/moe.md explains the knobs.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tuner_kernels.backends import intel
from tuner_kernels.common.configs import ConfigSet, KernelConfigs
from tuner_kernels.common.dtypes import itemsize
from tuner_kernels.gemm import cost as dense_cost
from tuner_kernels.gemm import scales
from tuner_kernels.gemm.configs import GEMM
from tuner_kernels.gemm.launch import m_subtiles
from tuner_kernels.hardware import Hardware
from tuner_kernels.moe import cost
from tuner_kernels.moe.launch import DOWN_KNOBS, split_config
from tuner_kernels.runtime import launch_options
from tuner_kernels.runtime.knob_rules import SWITCH, TILE_SIZE, KnobRules, oversized_tile, powers_of_two, whole_numbers
from tuner_kernels.template import Config, Shape, Space


class _Tiles(NamedTuple):
    """A grouped GEMM's tile sizes, stages and warps. BLOCK_K is for 16-bit operands."""

    m: Any
    n: Any
    k: Any
    stages: Any
    warps: Any

    def knobs(self) -> Config:
        return dict(zip(DOWN_KNOBS, self, strict=True))


class _Range(NamedTuple):
    """The tiles to search, as lists of values, while an expert gets at most `max_rows` on average."""

    max_rows: float
    space: _Tiles
    picks: Sequence[_Tiles]  # the last is legal for every shape


_GENERIC = [
    _Range(
        math.inf,
        _Tiles(m=[16, 64, 128], n=[32, 64, 128], k=[32, 64, 128], stages=[1, 2], warps=[4, 8]),
        [_Tiles(m=64, n=64, k=64, stages=2, warps=4), _Tiles(m=16, n=32, k=32, stages=2, warps=4)],
    )
]
_INTERPRETER = [
    _Range(
        math.inf,
        _Tiles(m=[16, 32, 64], n=[32, 64, 128], k=[32, 64, 128], stages=[2], warps=[4]),
        [_Tiles(m=64, n=128, k=128, stages=2, warps=4)],
    )
]
# These picks are the dense GEMM's winners on an H100, for as many rows.
_NVIDIA = [
    _Range(
        16,
        _Tiles(m=[16, 32, 64], n=[16, 32, 64, 128], k=[64, 128, 256], stages=[3, 4, 6], warps=[4]),
        [
            _Tiles(m=16, n=32, k=256, stages=4, warps=4),
            _Tiles(m=16, n=64, k=128, stages=4, warps=4),
            _Tiles(m=16, n=128, k=128, stages=3, warps=4),
            _Tiles(m=64, n=64, k=128, stages=3, warps=4),
            _Tiles(m=64, n=128, k=64, stages=4, warps=4),
            _Tiles(m=16, n=32, k=64, stages=3, warps=4),
        ],
    ),
    _Range(
        math.inf,
        _Tiles(m=[32, 64, 128], n=[64, 128, 256], k=[64, 128], stages=[3, 4, 5], warps=[4, 8]),
        [
            _Tiles(m=128, n=256, k=64, stages=4, warps=8),
            _Tiles(m=128, n=128, k=64, stages=4, warps=8),
            _Tiles(m=128, n=128, k=64, stages=3, warps=4),
            _Tiles(m=128, n=64, k=64, stages=3, warps=8),
            _Tiles(m=64, n=128, k=64, stages=4, warps=4),
            _Tiles(m=64, n=64, k=64, stages=4, warps=4),
            _Tiles(m=32, n=64, k=64, stages=3, warps=4),
        ],
    ),
]
# These follow the tiles of Intel's dense GEMM benchmarks.
_INTEL = [
    _Range(
        16,
        _Tiles(m=[8, 16, 32], n=[64, 128, 256], k=[32, 64], stages=[2, 3], warps=[4, 8, 16]),
        [
            _Tiles(m=16, n=64, k=64, stages=2, warps=4),
            _Tiles(m=8, n=128, k=64, stages=2, warps=4),
            _Tiles(m=32, n=128, k=32, stages=2, warps=8),
            _Tiles(m=16, n=64, k=32, stages=2, warps=8),
        ],
    ),
    _Range(
        128,
        _Tiles(m=[32, 64, 128], n=[64, 128, 256], k=[32, 64], stages=[2, 3], warps=[8, 16, 32]),
        [
            _Tiles(m=64, n=128, k=32, stages=2, warps=16),
            _Tiles(m=128, n=128, k=32, stages=2, warps=32),
            _Tiles(m=32, n=64, k=32, stages=2, warps=16),
        ],
    ),
    _Range(
        math.inf,
        _Tiles(m=[64, 128, 256], n=[64, 128, 256], k=[32, 64], stages=[2, 3], warps=[16, 32, 64]),
        [
            _Tiles(m=256, n=256, k=32, stages=2, warps=32),
            _Tiles(m=256, n=128, k=32, stages=2, warps=32),
            _Tiles(m=128, n=128, k=32, stages=2, warps=32),
            _Tiles(m=64, n=64, k=32, stages=2, warps=16),
        ],
    ),
]


def _block_k(size: int, shape: Shape) -> int:
    """Convert a BLOCK_K for 16-bit operands to the shape's dtype, keeping its bytes."""
    return min(size * 2 // itemsize(shape["dtype"]), scales.BLOCK if shape["scales"] == "block" else 256)


def _fits(config: Config, shape: Shape, hardware: Hardware) -> bool:
    """Apply the dense GEMM's rules. This kernel has no subtiles along M, which Hopper's tallest fp8 tiles need."""
    dense = cost.dense_config(config)
    whole = (
        hardware.backend != "cuda" or m_subtiles(dense, shape["dtype"], hardware.arch, shape["scales"] == "block") == 1
    )
    return whole and GEMM.legal(dense, cost.dense_shape(shape), hardware)


def _intel_rank(config: Config, shape: Shape, hardware: Hardware) -> float:
    """Put last the picks that would spill. 8-bit operands and fp32's unrolled dots need more registers."""
    tiles = dense_cost.footprint(cost.dense_config(config), cost.dense_shape(shape))
    return max(intel.register_pressure(config, tiles), 0.25 if itemsize(shape["dtype"]) == 2 else 0.0625)


def _config_set(
    ranges: Sequence[_Range],
    loads: Sequence[str],
    rank: Callable[[Config, Shape, Hardware], float] = lambda config, shape, hardware: 0,
) -> ConfigSet:
    """Build a backend's config set. `loads` lists its load styles, best first, and `rank` orders its picks."""

    def range_of(shape: Shape) -> _Range:
        return next(each for each in ranges if shape["m"] <= each.max_rows * shape["experts"])

    def prune(shape: Shape, hardware: Hardware) -> Space:
        space = range_of(shape).space
        # The order of the tiles matters only where a group has many rows of them.
        group_m = [8, 16] if shape["m"] > 1024 * shape["experts"] else [8]
        return space._replace(k=sorted({_block_k(k, shape) for k in space.k})).knobs() | {"GROUP_M": group_m}

    def picks(shape: Shape, hardware: Hardware) -> list[Config]:
        shared = launch_options.device_defaults(hardware) | {"GROUP_M": 8}
        tiles = [pick._replace(k=_block_k(pick.k, shape)) for pick in range_of(shape).picks]
        found = [[pick.knobs() | shared | {"LOADS": style} for pick in dict.fromkeys(tiles)] for style in loads]
        return [pick for each in found for pick in sorted(each, key=lambda pick: rank(pick, shape, hardware))]

    space: Space = ranges[-1].space.knobs() | {"LOADS": sorted(loads), "GROUP_M": [8]}
    return ConfigSet(space=space, picks=picks, prune=prune)


_GROUPED_KNOBS = dict.fromkeys(("BLOCK_M", "BLOCK_N", "BLOCK_K"), TILE_SIZE)
_GROUPED_KNOBS |= {name: GEMM.knob_rules.knobs[name] for name in ("LOADS", "GROUP_M")}

GROUPED = KernelConfigs(
    generic=_config_set(_GENERIC, ["pointers", "descriptors"]),
    overrides={
        "cuda": _config_set(_NVIDIA, ["tma", "pointers"], cost.clocks),
        "xpu": _config_set(_INTEL, ["descriptors", "pointers"], _intel_rank),
        "cpu": _config_set(_INTERPRETER, ["pointers", "descriptors", "tma"]),
    },
    knob_rules=KnobRules(_GROUPED_KNOBS, GEMM.knob_rules.conflict),
    supports=_fits,
    cost=cost.clocks,
)

# The layer.


def _paired(first: Any, second: Any) -> Config:
    """Join two products' configs, or their spaces, into the layer's."""
    return {**first, **{own: second[name] for name, own in DOWN_KNOBS.items()}}


def _all_local(shape: Shape) -> tuple[Shape, Shape]:
    """Return the products as an op sees them. The space and the default must not depend on a sample setting."""
    return cost.products(shape | {"ep": 1})


def _layer_picks(shape: Shape, hardware: Hardware) -> list[Config]:
    """Pair the two products' best picks, then their second best, and so on, within each load style."""
    first, second = (GROUPED.picks(product, hardware) for product in _all_local(shape))
    return [
        _paired(*pair) | {"GATHER": gather}
        for gather in LAYER.config_set(hardware).space["GATHER"]
        for style in dict.fromkeys(pick["LOADS"] for pick in first)
        for pair in zip(*([pick for pick in each if pick["LOADS"] == style] for each in (first, second)), strict=False)
    ]


def _layer_config_set(grouped: ConfigSet, gather: Sequence[int]) -> ConfigSet:
    """Build a backend's config set. `gather` lists the values of GATHER, best first."""
    return ConfigSet(
        space=_paired(grouped.space, grouped.space) | {"GATHER": gather},
        picks=_layer_picks,
        prune=lambda shape, hardware: _paired(*(grouped.prune(each, hardware) for each in _all_local(shape))),
    )


# A space has tens of thousands of pairs, but only a few hundred configs of each product.
@functools.lru_cache(4096)
def _product_clocks(config: tuple[Any, ...], shape: tuple[Any, ...], index: int, hardware: Hardware) -> float | None:
    """Estimate the time of a layer's first or second product, or return None if its config is not legal."""
    if not GROUPED.legal(dict(config), _all_local(dict(shape))[index], hardware):
        return None
    return cost.clocks(dict(config), cost.products(dict(shape))[index], hardware)


def _both_clocks(config: Config, shape: Shape, hardware: Hardware) -> list[float | None]:
    key = tuple(shape.items())
    return [_product_clocks(tuple(each.items()), key, at, hardware) for at, each in enumerate(split_config(config))]


def _layer_supports(config: Config, shape: Shape, hardware: Hardware) -> bool:
    """Return whether both products are legal. Pointer loads gain nothing from a copy."""
    return (config["GATHER"] or config["LOADS"] != "pointers") and None not in _both_clocks(config, shape, hardware)


def _layer_conflict(config: Config) -> str | None:
    m, n, k = (DOWN_KNOBS[f"BLOCK_{side}"] for side in "MNK")
    return GEMM.knob_rules.conflict(config) or oversized_tile(config, (m, n), (m, k), (k, n))


_DOWN_RULES = _GROUPED_KNOBS | {"num_stages": whole_numbers(0), "num_warps": powers_of_two(64)}

LAYER = KernelConfigs(
    generic=_layer_config_set(GROUPED.generic, [1]),
    overrides={
        "cuda": _layer_config_set(GROUPED.overrides["cuda"], [1]),
        # Gathered rows get no block loads, and spill.
        "xpu": _layer_config_set(GROUPED.overrides["xpu"], [0, 1]),
        "cpu": _layer_config_set(GROUPED.overrides["cpu"], [1, 0]),
    },
    knob_rules=KnobRules(_paired(_GROUPED_KNOBS, _DOWN_RULES) | {"GATHER": SWITCH}, _layer_conflict),
    supports=_layer_supports,
    cost=lambda config, shape, hardware: sum(each or math.inf for each in _both_clocks(config, shape, hardware)),
)
