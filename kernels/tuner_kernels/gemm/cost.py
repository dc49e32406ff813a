"""The GEMM's cost model: the memory that a config's tiles take, and an estimate of its time."""

from tuner_kernels.common.dtypes import itemsize
from tuner_kernels.common.operands import cdiv
from tuner_kernels.common.perf_model import LAUNCH_CLOCKS, KernelWork, estimate_clocks
from tuner_kernels.gemm.launch import TAIL, columns_per_output, extra_columns, m_subtiles, tail_columns_and_splits
from tuner_kernels.hardware import Footprint, Hardware
from tuner_kernels.template import Config, Shape

# Round figures from measurements on an H100, in vector operations for each element.
_STORE_OPS = 2  # to convert and store it
_ACTIVATION_OPS = 6  # also for `pre="exp"`
_APPROX_ACTIVATION_OPS = 3
_FP8_PROMOTION_OPS = 3  # to add an fp8 MMA's result to the fp32 accumulator
_ADDRESS_OPS_PER_BYTE = 0.5  # for pointer loads
# The memory traffic of writing one element of a split-K partial sum, and reading it back.
_PARTIAL_SUM_BYTES = 16
# On a shape with no tail, SPLIT_K="tail" runs the same kernel as SPLIT_K=1. This penalty makes a search prefer 1.
# It is small, so that a table's row with "tail" can still serve such a shape.
_NO_TAIL_PENALTY = 1.03
# By a tile's columns beyond a power of two, whose MMAs read A from shared memory again. Measured on an H100.
_EXTRA_COLUMNS_PENALTY = {16: 1.19, 32: 1.18, 64: 1.07}


def footprint(config: Config, shape: Shape, arch: str = "") -> Footprint:
    """Return the memory that one program's tiles take."""
    m, n, k = config["BLOCK_M"], config["BLOCK_N"], config["BLOCK_K"]
    # With split-K the main kernel stores 32-bit partial sums, and leaves the epilogue to the reduction.
    split_k = config["SPLIT_K"] not in (1, TAIL)
    accumulators = 2 if shape["act"] == "swiglu" and not split_k else 1
    rows = m // m_subtiles(config, shape["dtype"], arch, shape["scales"] == "block")
    # A persistent program holds its output and residual in shared memory while the next tile's loads are in flight.
    element_bytes = 4 if split_k else (1 + shape["residual"]) * itemsize(shape["out"])
    if config["SPLIT_K"] == TAIL:
        # It launches the kernel both with and without split-K.
        element_bytes = max(element_bytes, 4)
    staged_bytes = rows * n // config["SUBTILE"] * element_bytes
    return Footprint(
        stage_bytes=(m + accumulators * n) * k * itemsize(shape["dtype"]),
        resident_bytes=staged_bytes if config["PERSISTENT"] and config["LOADS"] != "pointers" else 0,
        accumulators=accumulators * m * n,
    )


def memory_bytes(s: Shape) -> int:
    """Return the least memory traffic of a shape: each operand read once, and the output written once."""
    operands = (s["m"] + s["n"] * columns_per_output(s["act"])) * s["k"] * itemsize(s["dtype"])
    return s["b"] * (operands + (1 + s["residual"]) * s["m"] * s["n"] * itemsize(s["out"]))


def tail_split(config: Config, shape: Shape, hardware: Hardware) -> tuple[int, int]:
    """Return how many of the last columns SPLIT_K="tail" would split along K, and into how many parts."""
    return tail_columns_and_splits(
        config["BLOCK_M"], config["BLOCK_N"], shape["b"], shape["m"], shape["n"], shape["k"], hardware.cores
    )


def clocks(config: Config, shape: Shape, hardware: Hardware) -> float:
    """Estimate a config's time on a shape, in clocks."""
    if config["SPLIT_K"] == TAIL:
        tail, splits = tail_split(config, shape, hardware)
        main = clocks(config | {"SPLIT_K": 1}, shape | {"n": shape["n"] - tail}, hardware)
        if not tail:
            return main * _NO_TAIL_PENALTY
        return main + clocks(config | {"SPLIT_K": splits}, shape | {"n": tail}, hardware)
    penalty = _EXTRA_COLUMNS_PENALTY.get(extra_columns(config["BLOCK_N"]), 1)
    main = penalty * estimate_clocks(work(config, shape, hardware), config, hardware)
    return main + LAUNCH_CLOCKS * (config["SPLIT_K"] > 1)


def work(config: Config, shape: Shape, hardware: Hardware) -> KernelWork:
    """Return the work of the main kernel."""
    tiles, splits = footprint(config, shape, hardware.arch), config["SPLIT_K"]
    activation_ops = _APPROX_ACTIVATION_OPS if config.get("APPROX") else _ACTIVATION_OPS
    m, k, width = config["BLOCK_M"], config["BLOCK_K"], shape["n"] * columns_per_output(shape["act"])
    partial_sum_bytes = _PARTIAL_SUM_BYTES * splits * shape["b"] * shape["m"] * width if splits > 1 else 0
    return KernelWork(
        programs=shape["b"] * splits * cdiv(shape["m"], m) * cdiv(width, tiles.accumulators // m),
        iterations=cdiv(shape["k"], k * splits),
        tiles=tiles,
        dtype=shape["dtype"],
        mma_flops=2 * tiles.accumulators * k,
        vector_ops=_ACTIVATION_OPS * m * k * (shape["pre"] != "none")
        + _ADDRESS_OPS_PER_BYTE * tiles.stage_bytes * (config["LOADS"] == "pointers")
        + _FP8_PROMOTION_OPS * tiles.accumulators * cdiv(k, 128) * (shape["dtype"] == "fp8"),
        epilogue_ops=tiles.accumulators * (_STORE_OPS + activation_ops * (shape["act"] != "none" and splits == 1)),
        dram_bytes=memory_bytes(shape) + partial_sum_bytes,
        persistent_programs=config["PERSISTENT"],
    )
