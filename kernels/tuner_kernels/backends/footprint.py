"""The sizes of a config's tiles, from which vendors judge what fits."""

from typing import NamedTuple

from tuner_kernels.common.dtypes import itemsize
from tuner_kernels.common.operands import head_blocks
from tuner_kernels.template import Config, Shape


class Footprint(NamedTuple):
    stage_bytes: int  # loaded by each step of the main loop
    resident_bytes: int  # kept through the loop
    accumulators: int  # fp32 values live in the loop


def attention(config: Config, shape: Shape) -> Footprint:
    m, n, (d, dv) = config["BLOCK_M"], config["BLOCK_N"], head_blocks(shape["d"], shape.get("dv") or shape["d"])
    size = itemsize(shape["dtype"])
    return Footprint(n * (d + dv) * size, m * d * size, m * (n + dv))


def gemm(config: Config, shape: Shape, bands: int = 1) -> Footprint:
    m, n, k = config["BLOCK_M"], config["BLOCK_N"], config["BLOCK_K"]
    split = config["SPLIT_K"] > 1
    # A split sum is stored in 32 bits, and its epilogue is another kernel's.
    sums = 2 if shape["act"] == "swiglu" and not split else 1
    tile_bytes = m // bands * n // config["SUBTILE"] * (4 if split else itemsize(shape["out"]))
    # A persistent program stages its output, and its residual, while the next tile's loads are in flight.
    tiles = 1 + (shape["residual"] and not split)
    staged = tiles * tile_bytes if config["PERSISTENT"] and config["LOADS"] != "pointers" else 0
    return Footprint((m + sums * n) * k * itemsize(shape["dtype"]), staged, sums * m * n)


def approximable(shape: Shape) -> bool:
    """Whether a GEMM may use the hardware's tanh. It has 11 good bits, which only bf16 hides."""
    return shape["out"] == "bf16" and shape["act"] in ("gelu_tanh", "silu", "swiglu")


def indirect(shape: Shape) -> bool:
    return bool(shape.get("page") or shape.get("block"))


def depth(stages: int, shape: Shape) -> int:
    """Where addresses come from a table, half of the stages go to loading those."""
    return (stages + 1) // 2 if indirect(shape) else stages
