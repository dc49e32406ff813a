"""The search spaces, seed configs and cost model for vLLM's kernel. One config serves both of a layer's products."""

from collections.abc import Sequence
from typing import Any

from tuner_kernels.backends import BACKENDS
from tuner_kernels.common.configs import ConfigSet, KernelConfigs
from tuner_kernels.common.dtypes import itemsize
from tuner_kernels.common.operands import cdiv
from tuner_kernels.common.perf_model import KernelWork, estimate_clocks
from tuner_kernels.hardware import Footprint, Hardware
from tuner_kernels.integrations.vllm import installed
from tuner_kernels.runtime import launch_options
from tuner_kernels.runtime.knob_rules import TILE_SIZE, KnobRules, one_of, whole_numbers
from tuner_kernels.template import Config, Shape, Space

# The tokens are sorted beforehand for each of these values of BLOCK_SIZE_M.
BLOCK_ROWS = (8, 16, 32, 64, 128, 256, 512)

_KNOBS = ("BLOCK_SIZE_M", "BLOCK_SIZE_N", "BLOCK_SIZE_K", "num_warps", "num_stages")
_ADDRESS_OPS_PER_BYTE, _SCALE_OPS, _STORE_OPS = 0.25, 2, 4

# By BLOCK_SIZE_M: BLOCK_SIZE_N, BLOCK_SIZE_K, warps and stages that often win in the files that vLLM ships.
_Winners = dict[int, Sequence[tuple[int, int, int, int]]]
_NVIDIA_16_BIT: _Winners = {
    16: [(64, 128, 4, 4), (128, 128, 8, 3), (64, 64, 4, 3), (32, 64, 4, 4)],
    32: [(128, 128, 4, 3), (128, 64, 4, 3)],
    64: [(128, 64, 4, 3), (128, 128, 8, 4)],
    128: [(256, 64, 8, 4), (128, 64, 8, 3)],
}
_NVIDIA_FP8: _Winners = {
    16: [(128, 128, 4, 3), (64, 128, 4, 4), (64, 128, 4, 5)],
    32: [(128, 128, 4, 3)],
    64: [(128, 128, 4, 3), (128, 128, 4, 4), (64, 128, 4, 3)],
    128: [(256, 128, 8, 4), (128, 128, 8, 3)],
}
_INTEL: _Winners = {
    16: [(128, 64, 16, 3), (64, 64, 8, 3)],
    32: [(128, 32, 8, 3), (128, 32, 8, 4)],
    64: [(128, 32, 8, 3)],
    128: [(128, 32, 8, 3), (64, 32, 4, 3)],
    256: [(128, 32, 16, 3), (128, 32, 16, 4), (64, 32, 8, 3)],
}


def rows_per_expert(shape: Shape) -> float:
    """Return the mean number of tokens that an expert gets."""
    return shape["tokens"] * shape["top_k"] / (shape["experts"] * shape["ep"])


def active_experts(shape: Shape) -> float:
    """Return the expected number of experts that get a token, if routing is uniform."""
    idle = (1 - shape["top_k"] / (shape["experts"] * shape["ep"])) ** shape["tokens"]
    return shape["experts"] * (1 - idle)


def products(shape: Shape) -> tuple[tuple[int, int], tuple[int, int]]:
    """Return n and k of the gate and up product, and of the down product."""
    return (2 * shape["i"], shape["h"]), (shape["h"], shape["i"])


def flops(shape: Shape) -> float:
    """Return the FLOPs of both products."""
    return sum(2 * n * k for n, k in products(shape)) * rows_per_expert(shape) * shape["experts"]


def memory_bytes(shape: Shape) -> float:
    """Return the least memory traffic of both products."""
    return sum(_product_bytes(shape, n, k) for n, k in products(shape))


def default(shape: Shape, hardware: Hardware) -> Config:
    """Return vLLM's own untuned config. A search then reports its gain over vLLM, and never returns a slower one."""
    # Where vLLM sets no warps or stages, Triton's defaults apply.
    own = {"GROUP_SIZE_M": 1, "num_warps": 4, "num_stages": 3 if hardware.backend == "cuda" else 2}
    own |= launch_options.device_defaults(hardware) | installed.chosen_config(shape, hardware.backend, hardware.name)
    return {name: own[name] for name in CONFIGS.unpruned_space(hardware)}


def legal(config: Config, shape: Shape, hardware: Hardware) -> bool:
    """Return whether a config should fit the device. vLLM's own is always tried, even if the estimate is against it."""
    return CONFIGS.legal(config, shape, hardware) or config == default(shape, hardware)


def template_fields() -> dict[str, Any]:
    """Return the template's fields that concern configs, with vLLM's own config as the default."""
    return CONFIGS.template_fields() | {"default": default, "legal": legal}


def _product_bytes(shape: Shape, n: int, k: int) -> float:
    rows, size = rows_per_expert(shape) * shape["experts"], itemsize(shape["dtype"])
    return active_experts(shape) * n * k * size + rows * n * 2 + min(rows, shape["tokens"]) * k * size


def _block_k(config: Config, shape: Shape) -> int:
    """Return the BLOCK_SIZE_K that vLLM launches with, which is at most a scale's block."""
    return min(config["BLOCK_SIZE_K"], *installed.SCALE_BLOCK) if shape["scales"] == "block" else config["BLOCK_SIZE_K"]


def _footprint(config: Config, shape: Shape) -> Footprint:
    m, n = config["BLOCK_SIZE_M"], config["BLOCK_SIZE_N"]
    return Footprint((m + n) * _block_k(config, shape) * itemsize(shape["dtype"]), 0, m * n)


def _for_backend(config: Config) -> Config:
    """Add the tile's rows under the name that the backends read."""
    return config | {"BLOCK_M": config["BLOCK_SIZE_M"]}


def _fits(config: Config, shape: Shape, hardware: Hardware) -> bool:
    return BACKENDS[hardware.backend].fits(_for_backend(config), _footprint(config, shape), shape["dtype"], hardware)


def _clocks(config: Config, shape: Shape, hardware: Hardware) -> float:
    m, block_k, tiles = config["BLOCK_SIZE_M"], _block_k(config, shape), _footprint(config, shape)
    # Each expert's rows are padded to whole tiles, which adds half a tile on average.
    active = active_experts(shape)
    row_tiles = max(active, rows_per_expert(shape) * shape["experts"] / m + active / 2)
    scaled = shape["scales"] == "block"
    # A block's product is scaled before it is added, so it needs accumulators of its own.
    live = tiles._replace(accumulators=tiles.accumulators * (1 + scaled))
    work = (
        KernelWork(
            programs=max(round(row_tiles * cdiv(n, config["BLOCK_SIZE_N"])), 1),
            iterations=cdiv(k, block_k),
            tiles=live,
            dtype=shape["dtype"],
            mma_flops=2 * tiles.accumulators * block_k,
            vector_ops=_ADDRESS_OPS_PER_BYTE * tiles.stage_bytes + _SCALE_OPS * tiles.accumulators * scaled,
            epilogue_ops=_STORE_OPS * tiles.accumulators,
            dram_bytes=_product_bytes(shape, n, k),
        )
        for n, k in products(shape)
    )
    return sum(estimate_clocks(each, _for_backend(config), hardware) for each in work)


def _prune(shape: Shape, hardware: Hardware) -> Space:
    space, rows = CONFIGS.config_set(hardware).space, rows_per_expert(shape)
    # Hopper's fastest instructions need 64 rows, so that many can pay even when most are padding.
    tallest = max(4 * rows, 64)
    pruned = {
        "BLOCK_SIZE_M": [m for m in space["BLOCK_SIZE_M"] if isinstance(m, int) and min(rows / 16, 64) <= m <= tallest]
    }
    if rows < 8:
        # Few experts have a second tile to share weights with, and each further value would cost compiles.
        pruned["GROUP_SIZE_M"] = [1, 16]
    if shape["scales"] == "block":
        pruned["BLOCK_SIZE_K"] = [
            k for k in space["BLOCK_SIZE_K"] if isinstance(k, int) and k <= installed.SCALE_BLOCK[1]
        ]
    return pruned


def _picks(winners: _Winners, shape: Shape) -> list[Config]:
    """Return the winners for the two tile heights that are nearest to an expert's rows."""
    rows = rows_per_expert(shape)
    # With skewed routing, the busier experts get about twice the mean.
    heights = sorted(winners, key=lambda m: max(m / (2 * rows), 2 * rows / m))[: 1 if rows < 4 else 2]
    # Grouping shares an expert's weights between its tiles, so it needs an expert to have several.
    return [
        dict(zip(_KNOBS, (m, *rest), strict=True)) | {"GROUP_SIZE_M": 16 if rows > 2 * m else 1}
        for m in heights
        for rest in winners[m]
    ]


CONFIGS = KernelConfigs(
    generic=ConfigSet(
        space={
            "BLOCK_SIZE_M": [16, 32, 64, 128, 256],
            "BLOCK_SIZE_N": [32, 64, 128, 256],
            "BLOCK_SIZE_K": [32, 64, 128, 256],
            "GROUP_SIZE_M": [1, 16, 32, 64],
            "num_warps": [4, 8],
            "num_stages": [2, 3, 4, 5],
        },
        picks=lambda shape, hardware: _picks(_NVIDIA_FP8 if shape["dtype"] == "fp8" else _NVIDIA_16_BIT, shape),
        fits=_fits,
        prune=_prune,
    ),
    overrides={
        "xpu": ConfigSet(
            space={
                "BLOCK_SIZE_M": [8, 16, 32, 64, 128, 256],
                "BLOCK_SIZE_N": [32, 64, 128, 256],
                "BLOCK_SIZE_K": [32, 64, 128],
                "GROUP_SIZE_M": [1, 8, 16],
                "num_warps": [4, 8, 16, 32],
                "num_stages": [2, 3, 4],
            },
            picks=lambda shape, hardware: _picks(_INTEL, shape),
            fits=_fits,
            prune=_prune,
        ),
    },
    knob_rules=KnobRules(
        {
            "BLOCK_SIZE_M": one_of(*BLOCK_ROWS),
            "BLOCK_SIZE_N": TILE_SIZE,
            "BLOCK_SIZE_K": TILE_SIZE,
            "GROUP_SIZE_M": whole_numbers(1),
        }
    ),
    cost=_clocks,
)
