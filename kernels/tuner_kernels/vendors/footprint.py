"""The sizes of a config's tiles, from which vendors judge what fits."""

from typing import NamedTuple

from tuner_kernels.dtypes import itemsize
from tuner_kernels.operands import head_blocks
from tuner_kernels.template import Config, Shape


class Footprint(NamedTuple):
    stage_bytes: int  # loaded by each step of the main loop
    resident_bytes: int  # kept through the loop
    accumulators: int  # fp32 values live in the loop


def attention(config: Config, shape: Shape) -> Footprint:
    m, n, (d, dv) = config["BLOCK_M"], config["BLOCK_N"], head_blocks(shape["d"], shape.get("dv") or shape["d"])
    size = itemsize(shape["dtype"])
    return Footprint(n * (d + dv) * size, m * d * size, m * (n + dv))


def gemm(config: Config, shape: Shape) -> Footprint:
    m, n, k = config["BLOCK_M"], config["BLOCK_N"], config["BLOCK_K"]
    size = itemsize(shape["dtype"])
    # A persistent program stages its output while the next tile's loads are in flight.
    staged = m * n * size // config["SUBTILE"] if config["PERSISTENT"] and config["LOADS"] != "pointers" else 0
    return Footprint((m + n) * k * size, staged, m * n)
