"""Attention's cost models: the memory that a config's tiles take, and an estimate of each template's time in clocks.

The templates differ only in how many query tiles there are, and how many keys each one reads.
"""

from tuner_kernels.attention import warp_specialized
from tuner_kernels.attention.shapes import head_blocks, query_dtype
from tuner_kernels.backends import BACKENDS
from tuner_kernels.common.dtypes import itemsize
from tuner_kernels.common.operands import cdiv
from tuner_kernels.common.perf_model import LAUNCH_CLOCKS, KernelWork, estimate_clocks
from tuner_kernels.hardware import Footprint, Hardware
from tuner_kernels.template import Config, Shape

_SOFTMAX_OPS = 12  # vector operations for each score: scale, max, exp, sum and convert
_STORE_OPS = 8  # for each output element


def footprint(config: Config, shape: Shape) -> Footprint:
    """Return the memory that one program's tiles take."""
    m, n, (d, dv) = config["BLOCK_M"], config["BLOCK_N"], head_blocks(shape["d"], shape.get("dv") or shape["d"])
    size, stored_size = itemsize(query_dtype(shape)), itemsize(shape["dtype"])
    # Keys or values that were converted from fp8 may go through shared memory again.
    converted = n * max(d, dv) if stored_size < size else 0
    return Footprint(n * (d + dv) * stored_size, resident_bytes=(m * d + converted) * size, accumulators=m * (n + dv))


def has_indirect_loads(shape: Shape) -> bool:
    """Return whether the keys' addresses come from a table, as in a paged cache or a sparse layout."""
    return bool(shape.get("page") or shape.get("block"))


def with_effective_stages(config: Config, shape: Shape) -> Config:
    """Return the config with the stages that hold keys and values. With indirect loads, half go to the addresses."""
    return config | {"num_stages": (config["num_stages"] + 1) // 2} if has_indirect_loads(shape) else config


def dense(config: Config, shape: Shape, hardware: Hardware) -> float:
    """Estimate the time of `attn`."""
    config = _whole_program(config)
    tiles = shape["b"] * shape["h"] * cdiv(shape["sq"], config["BLOCK_M"])
    keys_per_tile = _keys_per_tile(config, shape, shape["sq"], shape["sk"], shape["causal"])
    return _clocks(config, shape, hardware, tiles, keys_per_tile, total_keys=shape["b"] * shape["sk"])


def varlen(config: Config, shape: Shape, hardware: Hardware) -> float:
    """Estimate the time of `attn-varlen`."""
    config = _whole_program(config)
    tiles = shape["h"] * (shape["tokens"] // config["BLOCK_M"] + cdiv(shape["seqs"], 2))
    # Most queries are in the longer sequences, so take the geometric mean of the average and the longest length.
    length = (shape["tokens"] / shape["seqs"] * shape["max"]) ** 0.5
    keys_per_tile = _keys_per_tile(config, shape, length, length, shape["mask"] != "none")
    return _clocks(config, shape, hardware, tiles, keys_per_tile, total_keys=shape["tokens"])


def decode(config: Config, shape: Shape, hardware: Hardware) -> float:
    """Estimate the time of `attn-decode`."""
    packed_heads = shape["h"] // shape["hkv"] if config["PACK"] else 1
    tiles = shape["b"] * shape["h"] // packed_heads * cdiv(shape["sq"] * packed_heads, config["BLOCK_M"])
    keys_per_tile = min(shape["window"] or shape["sk"], shape["sk"] * shape.get("fill", 1))
    return _clocks(config, shape, hardware, tiles, keys_per_tile, total_keys=shape["b"] * keys_per_tile)


def sparse(config: Config, shape: Shape, hardware: Hardware) -> float:
    """Estimate the time of `attn-sparse`."""
    tiles = shape["b"] * shape["h"] * cdiv(shape["sq"], config["BLOCK_M"])
    keys_per_tile = shape["density"] * (shape["sk"] - shape["sq"] / 2)
    total_keys = shape["b"] * shape["sk"] * shape["density"]
    return _clocks(config, shape, hardware, tiles, keys_per_tile, total_keys)


def _whole_program(config: Config) -> Config:
    """Return a config with the rows, warps and registers of all a warp-specialised program's consumers."""
    if not config.get("WARP_SPECIALIZE"):
        return config
    consumers = config["CONSUMERS"]
    summed = {name: consumers * config[name] for name in ("BLOCK_M", "num_warps")}
    return config | summed | {"maxnreg": warp_specialized.REGISTERS[consumers].consumer}


def _keys_per_tile(config: Config, shape: Shape, sq: float, sk: float, causal: bool) -> float:
    """Return how many keys an average query tile loops over. Tiles on a mask's edge are computed in full."""
    edge = max(config["BLOCK_M"], config["BLOCK_N"])
    keys = max(sk - sq / 2, sk / 2) + edge / 2 if causal else sk
    return min(keys, shape["window"] * (1 if causal else 2) + edge) if shape["window"] else keys


def _clocks(
    config: Config, shape: Shape, hardware: Hardware, query_tiles: int, keys_per_tile: float, total_keys: float
) -> float:
    m, n, splits = config["BLOCK_M"], config["BLOCK_N"], config.get("SPLITS", 1)
    dv, size = shape.get("dv", shape["d"]), itemsize(shape["dtype"])
    tiles = footprint(config, shape)
    if config["num_stages"] == 1:
        # Keys and values then share one buffer.
        tiles = tiles._replace(resident_bytes=tiles.resident_bytes - tiles.stage_bytes // 2)
    if BACKENDS[hardware.backend].core(config, hardware).warps_per_mma > 1:
        # Chained warp-group MMAs give each warp 16 rows, so warps beyond the tile's rows repeat the others' work.
        m = max(m, 16 * config["num_warps"])
    work = KernelWork(
        programs=query_tiles * splits,
        iterations=max(keys_per_tile / splits / n, 1),
        tiles=tiles,
        dtype=query_dtype(shape),
        mma_flops=2 * m * n * (shape["d"] + dv),
        vector_ops=m * (_SOFTMAX_OPS * n + dv),
        epilogue_ops=_STORE_OPS * m * dv,
        dram_bytes=total_keys * shape["hkv"] * (shape["d"] + dv) * size,
        persistent_programs=config.get("PERSISTENT", 0),
        warp_specialized=bool(config.get("WARP_SPECIALIZE")),
    )
    return estimate_clocks(work, with_effective_stages(config, shape), hardware) + LAUNCH_CLOCKS * (splits > 1)
