"""The attention templates' cost models. They differ in how many query tiles there are, and how many keys each sees."""

from tuner_kernels import cost
from tuner_kernels.backends import BACKENDS, footprint
from tuner_kernels.common.dtypes import itemsize
from tuner_kernels.common.operands import cdiv
from tuner_kernels.hardware import Hardware
from tuner_kernels.template import Config, Shape

# Vector operations for each score (scale, max, exp, sum, convert), and for each output.
_SOFTMAX, _STORE = 12, 8


def dense(config: Config, shape: Shape, hardware: Hardware) -> float:
    tiles = shape["b"] * shape["h"] * cdiv(shape["sq"], config["BLOCK_M"])
    seen = _seen(config, shape, shape["sq"], shape["sk"], shape["causal"])
    return _clocks(config, shape, hardware, tiles, seen, shape["b"] * shape["sk"])


def varlen(config: Config, shape: Shape, hardware: Hardware) -> float:
    tiles = shape["h"] * (shape["tokens"] // config["BLOCK_M"] + cdiv(shape["seqs"], 2))
    # Most queries are in the longer sequences.
    length = (shape["tokens"] / shape["seqs"] * shape["max"]) ** 0.5
    seen = _seen(config, shape, length, length, shape["mask"] != "none")
    return _clocks(config, shape, hardware, tiles, seen, shape["tokens"])


def decode(config: Config, shape: Shape, hardware: Hardware) -> float:
    packed = shape["h"] // shape["hkv"] if config["PACK"] else 1
    tiles = shape["b"] * shape["h"] // packed * cdiv(shape["sq"] * packed, config["BLOCK_M"])
    seen = min(shape["window"] or shape["sk"], shape["sk"] * shape.get("fill", 1))
    return _clocks(config, shape, hardware, tiles, seen, shape["b"] * seen)


def sparse(config: Config, shape: Shape, hardware: Hardware) -> float:
    tiles = shape["b"] * shape["h"] * cdiv(shape["sq"], config["BLOCK_M"])
    seen = shape["density"] * (shape["sk"] - shape["sq"] / 2)
    return _clocks(config, shape, hardware, tiles, seen, shape["b"] * shape["sk"] * shape["density"])


def _seen(config: Config, shape: Shape, sq: float, sk: float, causal: bool) -> float:
    """The keys that an average query tile walks over. Tiles on a mask's edge are computed whole."""
    edge = max(config["BLOCK_M"], config["BLOCK_N"])
    seen = max(sk - sq / 2, sk / 2) + edge / 2 if causal else sk
    return min(seen, shape["window"] * (1 if causal else 2) + edge) if shape["window"] else seen


def _clocks(config: Config, shape: Shape, hardware: Hardware, tiles: int, seen: float, keys: float) -> float:
    m, n, splits = config["BLOCK_M"], config["BLOCK_N"], config.get("SPLITS", 1)
    dv, size = shape.get("dv", shape["d"]), itemsize(shape["dtype"])
    sizes = footprint.attention(config, shape)
    if config["num_stages"] == 1:
        # Keys and values then take turns in one buffer.
        sizes = sizes._replace(resident_bytes=sizes.resident_bytes - sizes.stage_bytes // 2)
    if BACKENDS[hardware.backend].core(config, hardware).team > 1:
        # Chained products give each warp 16 rows, so warps beyond the tile's rows repeat the others' work.
        m = max(m, 16 * config["num_warps"])
    loop = cost.Loop(
        programs=tiles * splits,
        steps=max(seen / splits / n, 1),
        tiles=sizes,
        dtype=shape["dtype"],
        flops=2 * m * n * (shape["d"] + dv),
        vector_ops=m * (_SOFTMAX * n + dv),
        closing_ops=_STORE * m * dv,
        traffic=keys * shape["hkv"] * (shape["d"] + dv) * size,
    )
    stages = {"num_stages": footprint.depth(config["num_stages"], shape)}
    return cost.clocks(loop, config | stages, hardware) + cost.LAUNCH * (splits > 1)
