"""The `gemm` template's cost model."""

from tuner_kernels import cost
from tuner_kernels.dtypes import itemsize
from tuner_kernels.gemm.fusion import widening
from tuner_kernels.hardware import Hardware
from tuner_kernels.operands import cdiv
from tuner_kernels.template import Config, Shape
from tuner_kernels.vendors import footprint

# Vector operations for each element: to convert and store it, and for an activation or an exp.
_STORE, _FUNCTION = 8, 16


def traffic(s: Shape) -> int:
    operands = (s["m"] + s["n"] * widening(s["act"])) * s["k"] * itemsize(s["dtype"])
    return s["b"] * (operands + (1 + s["residual"]) * s["m"] * s["n"] * itemsize(s["out"]))


def clocks(config: Config, shape: Shape, hardware: Hardware) -> float:
    tiles, splits = footprint.gemm(config, shape), config["SPLIT_K"]
    m, k, width = config["BLOCK_M"], config["BLOCK_K"], shape["n"] * widening(shape["act"])
    parts_bytes = 8 * splits * shape["b"] * shape["m"] * width if splits > 1 else 0
    loop = cost.Loop(
        programs=shape["b"] * splits * cdiv(shape["m"], m) * cdiv(width, tiles.accumulators // m),
        steps=cdiv(shape["k"], k * splits),
        tiles=tiles,
        dtype=shape["dtype"],
        flops=2 * tiles.accumulators * k,
        vector_ops=_FUNCTION * m * k * (shape["pre"] != "none"),
        closing_ops=tiles.accumulators * (_STORE + _FUNCTION * (shape["act"] != "none" and splits == 1)),
        traffic=traffic(shape) + parts_bytes,
    )
    return cost.clocks(loop, config, hardware) + cost.LAUNCH * (splits > 1)
