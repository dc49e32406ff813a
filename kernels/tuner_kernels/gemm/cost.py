"""The `gemm` template's cost model."""

from tuner_kernels import cost
from tuner_kernels.backends import footprint, ptx
from tuner_kernels.common.dtypes import itemsize
from tuner_kernels.common.operands import cdiv
from tuner_kernels.gemm.fusion import widening
from tuner_kernels.hardware import Hardware
from tuner_kernels.template import Config, Shape

# Round figures from sweeps on an H100. Vector operations for each element: to convert and store it, for an
# activation or an exp, for an approximate one, and to move an fp8 sum into fp32.
_STORE, _FUNCTION, _APPROXIMATE, _PROMOTE = 2, 6, 3, 3
_ADDRESSING = 0.5  # for each byte that is loaded through pointers
_PART_BYTES = 16  # what a split sum's part costs to write and read back, for each element


def traffic(s: Shape) -> int:
    operands = (s["m"] + s["n"] * widening(s["act"])) * s["k"] * itemsize(s["dtype"])
    return s["b"] * (operands + (1 + s["residual"]) * s["m"] * s["n"] * itemsize(s["out"]))


def clocks(config: Config, shape: Shape, hardware: Hardware) -> float:
    tiles = footprint.gemm(config, shape, ptx.bands(config, shape["dtype"], hardware.arch))
    splits, activation = config["SPLIT_K"], _APPROXIMATE if config.get("APPROX") else _FUNCTION
    m, k, width = config["BLOCK_M"], config["BLOCK_K"], shape["n"] * widening(shape["act"])
    parts_bytes = _PART_BYTES * splits * shape["b"] * shape["m"] * width if splits > 1 else 0
    loop = cost.Loop(
        programs=shape["b"] * splits * cdiv(shape["m"], m) * cdiv(width, tiles.accumulators // m),
        steps=cdiv(shape["k"], k * splits),
        tiles=tiles,
        dtype=shape["dtype"],
        flops=2 * tiles.accumulators * k,
        vector_ops=_FUNCTION * m * k * (shape["pre"] != "none")
        + _ADDRESSING * tiles.stage_bytes * (config["LOADS"] == "pointers")
        + _PROMOTE * tiles.accumulators * cdiv(k, 128) * (shape["dtype"] == "fp8"),
        closing_ops=tiles.accumulators * (_STORE + activation * (shape["act"] != "none" and splits == 1)),
        traffic=traffic(shape) + parts_bytes,
        resident=config["PERSISTENT"],
    )
    return cost.clocks(loop, config, hardware) + cost.LAUNCH * (splits > 1)
