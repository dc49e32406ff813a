"""The backward pass's cost model: the memory that each kernel's tiles take, and an estimate of the time in clocks."""

from typing import NamedTuple

from tuner_kernels.attention.shapes import head_blocks
from tuner_kernels.backends import BACKENDS
from tuner_kernels.common.dtypes import itemsize
from tuner_kernels.common.operands import cdiv
from tuner_kernels.common.perf_model import LAUNCH_CLOCKS, KernelWork, estimate_clocks
from tuner_kernels.hardware import Footprint, Hardware
from tuner_kernels.template import Config, Shape

_SCORE_OPS = 12  # vector operations for each score: scale, exp, dS and convert
_STORE_OPS = 8  # for each element of a gradient
# For each element of dQ that a tile adds, by the load style.
_ATOMIC_OPS = {"tma": 6, "descriptors": 16, "pointers": 16}


class Loop(NamedTuple):
    """The main loop of one of the two kernels."""

    rows: int  # that a program keeps
    columns: int  # in each iteration
    tiles: Footprint

    def config(self, config: Config) -> Config:
        """Return the config with this loop's rows as BLOCK_M, which is where the backends look for an MMA's rows."""
        return config | {"BLOCK_M": self.rows}


def loops(config: Config, shape: Shape) -> tuple[Loop, Loop]:
    """Return the dK and dV kernel's loop, and the dQ kernel's."""
    (d, dv), size = head_blocks(shape["d"], shape["dv"]), itemsize(shape["dtype"])
    row_bytes, m, n = (d + dv) * size, config["BLOCK_M"], config["BLOCK_N"]
    # With atomics, dS and the tile of dQ pass through shared memory. That tile takes the registers of the scores.
    atomic_bytes, dq_tile = (m * n * size + 4 * m * d, m * d) if config["ATOMIC"] else (0, 0)
    if config["ATOMIC"] and (config["LOADS"] != "tma" or "tokens" in shape):
        # Keys that are loaded through pointers are stored a second time, transposed.
        atomic_bytes += n * d * size
    dkdv = Footprint(m * row_bytes, n * row_bytes + atomic_bytes, n * (d + dv) + max(2 * m * n, m * n + dq_tile))
    dq_m, dq_n = config["DQ_BLOCK_M"], config["DQ_BLOCK_N"]
    dq = Footprint(dq_n * row_bytes, dq_m * row_bytes, dq_m * (d + 2 * dq_n))
    return Loop(n, m, dkdv), Loop(dq_m, dq_n, dq)


def key_tiles(shape: Shape, rows: int) -> int:
    """Return how many tiles of this many keys one head has, over all sequences."""
    return _tiles(shape, "sk", rows)


def is_triangular(shape: Shape) -> bool:
    """Return whether the shape's mask hides the keys on one side of each query."""
    return bool(shape["causal"]) if "causal" in shape else shape["mask"] != "none"


def clocks(config: Config, shape: Shape, hardware: Hardware) -> float:
    """Estimate the time of `attn-bwd` or `attn-varlen-bwd`."""
    (dkdv, dq), d, dv, size = loops(config, shape), shape["d"], shape["dv"], itemsize(shape["dtype"])
    group, atomic = shape["h"] // shape["hkv"], bool(config["ATOMIC"])
    splits = min(config["SPLITS"], group)
    queries, keys = (shape["tokens"] if "tokens" in shape else shape["b"] * shape[name] for name in ("sq", "sk"))
    query_bytes, key_bytes = queries * shape["h"] * (d + dv) * size, keys * shape["hkv"] * (d + dv) * size

    def loop_clocks(loop: Loop, programs: int, columns: float, widths: int, extra_ops: int, stored: int) -> float:
        core, rows, tiles = BACKENDS[hardware.backend].core(loop.config(config), hardware), loop.rows, loop.tiles
        if core.warps_per_mma > 1:
            # Chained warp-group MMAs give each warp 16 rows, so warps beyond the tile's rows repeat the others' work.
            rows = max(rows, 16 * config["num_warps"])
            # Under 64 columns, the two products with the kept tiles wait for shared memory.
            widths += (d + dv) * max(64 - loop.columns, 0) // (2 * loop.columns)
        if not core.smem_buffers:
            # The kept tiles are in registers too.
            tiles = tiles._replace(accumulators=tiles.accumulators + tiles.resident_bytes // 4)
        work = KernelWork(
            programs=programs,
            iterations=max(columns / loop.columns, 1),
            tiles=tiles,
            dtype=shape["dtype"],
            mma_flops=2 * rows * loop.columns * widths,
            vector_ops=loop.columns * (_SCORE_OPS * rows + extra_ops),
            epilogue_ops=_STORE_OPS * loop.rows * stored,
            dram_bytes=query_bytes + 2 * key_bytes,
        )
        return estimate_clocks(work, loop.config(config), hardware)

    def pass_clocks(moved_bytes: float) -> float:
        core = BACKENDS[hardware.backend].core(config, hardware)
        return LAUNCH_CLOCKS + moved_bytes / (core.dram_bytes_per_clock * hardware.cores)

    programs, columns = key_tiles(shape, dkdv.rows) * shape["hkv"] * splits, _columns(shape, dkdv, "sk")
    atomic_ops = atomic * _ATOMIC_OPS[config["LOADS"]] * d
    total = loop_clocks(dkdv, programs, columns * group / splits, 2 * (d + dv) + atomic * d, atomic_ops, d + dv)
    if splits > 1:
        total += 2 * pass_clocks(key_bytes * splits * 4 / size)
    if atomic:
        return total + 2 * pass_clocks(queries * shape["h"] * d * (4 + 1.5 * size))
    programs = _tiles(shape, "sq", dq.rows) * shape["h"]
    return total + loop_clocks(dq, programs, _columns(shape, dq, "sq"), 2 * d + dv, 0, d + dv)


def _tiles(shape: Shape, length: str, rows: int) -> int:
    if "tokens" in shape:
        return shape["tokens"] // rows + cdiv(shape["seqs"], 2)
    return shape["b"] * cdiv(shape[length], rows)


def _columns(shape: Shape, loop: Loop, rows_key: str) -> float:
    """Return how many columns an average tile of rows loops over. Tiles on a mask's edge are computed in full."""
    if "tokens" in shape:
        # Most tokens are in the longer sequences, so take the geometric mean of the average and the longest length.
        shape = shape | dict.fromkeys(("sq", "sk"), (shape["tokens"] / shape["seqs"] * shape["max"]) ** 0.5)
    sq, sk, triangular, edge = shape["sq"], shape["sk"], is_triangular(shape), max(loop.rows, loop.columns)
    keys = max(sk - sq / 2, sk / 2) + edge / 2 if triangular else sk
    if shape["window"]:
        keys = min(keys, shape["window"] * (1 if triangular else 2) + edge)
    return keys * sq / shape[rows_key]
