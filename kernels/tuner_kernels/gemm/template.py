"""The `gemm` template."""

from tuner_kernels.backends import Planner, footprint
from tuner_kernels.common.dtypes import DTYPES, OPERANDS, OUTPUTS, itemsize
from tuner_kernels.common.operands import block_loadable, cdiv
from tuner_kernels.gemm import cost, samples
from tuner_kernels.gemm.arguments import MOST_INT8_TERMS, PRE
from tuner_kernels.gemm.fusion import widening
from tuner_kernels.gemm.launch import launch
from tuner_kernels.gemm.peers import peers
from tuner_kernels.gemm.reference import ACTIVATIONS, reference
from tuner_kernels.hardware import Hardware
from tuner_kernels.template import Config, Key, Shape, Space
from tuner_kernels.version import BuiltinTemplate

_SPLITS = (2, 3, 4, 8, 16, 32)
_FEWEST_TERMS = 64  # in one part of a split sum
_LARGEST_TILE = 128 * 256
_WAVES = 4


def _derive(given: Shape) -> Shape:
    dtype = given.get("dtype", "bf16")
    out = dtype if dtype in DTYPES else "fp32" if dtype == "tf32" else "bf16"
    # An operand of one row has the same strides in both orders, and the op calls it row-major.
    orders = zip(given.get("layout", "nt"), (given.get("m"), given.get("k")), strict=True)
    return {"out": out} | given | {"layout": "".join("n" if rows == 1 else order for order, rows in orders)}


def _check_shape(shape: Shape) -> None:
    dtype = shape["dtype"]
    if shape["pre"] != "none" and itemsize(dtype) == 1:
        raise ValueError(f"pre={shape['pre']} cannot be applied to {dtype}: use bf16, fp16, fp32 or tf32")
    fused = shape["bias"] or shape["residual"] or shape["act"] != "none" or shape["scales"] != "none"
    if shape["out"] == "int32" and (dtype != "int8" or fused):
        raise ValueError("out=int32 is for a plain int8 product: use bf16, fp16 or fp32")
    if dtype == "int8" and shape["k"] > MOST_INT8_TERMS:
        raise ValueError(f"an int8 sum of over {MOST_INT8_TERMS} terms can overflow: use a smaller k")


def _splits(shape: Shape, hardware: Hardware) -> Space:
    """Splitting the sum pays only where the output is too small to fill the device."""
    cells = shape["b"] * max(shape["m"], 128) * shape["n"] * widening(shape["act"])
    most = min(shape["k"] // _FEWEST_TERMS, 2 * hardware.cores * _LARGEST_TILE // cells)
    return {"SPLIT_K": [1, *(count for count in _SPLITS if count <= most)]}


def _legal(config: Config, shape: Shape, hardware: Hardware) -> bool:
    size = itemsize(shape["dtype"])
    return (
        config["BLOCK_K"] * size >= 32
        and (config["LOADS"] == "pointers" or _describable(config, shape, size))
        and (config["SPLIT_K"] == 1 or _splittable(config, shape, hardware))
        and config["BLOCK_N"] >= 16 * config["SUBTILE"]
        and (not config.get("APPROX") or footprint.approximable(shape))
    )


def _describable(config: Config, shape: Shape, size: int) -> bool:
    """Descriptors need stored rows, and a tile's rows, that are a multiple of 16 bytes."""
    a_order, b_order = shape["layout"]
    m, n, k = shape["m"], shape["n"], shape["k"]
    a_rows, a_row = (k, m) if a_order == "t" else (m, k)
    b_rows, b_row = (n, k) if b_order == "t" else (k, n)
    spans = a_row * size, b_row * size, n * itemsize(shape["out"])
    if config["LOADS"] == "descriptors" and not all(map(block_loadable, (a_rows, b_rows, m), spans, spans)):
        return False
    return all(span % 16 == 0 for span in (*spans, config["BLOCK_M" if a_order == "t" else "BLOCK_K"] * size))


def _splittable(config: Config, shape: Shape, hardware: Hardware) -> bool:
    """Every part has work, the parts fill the device a few times at most, and no knob is set that would do nothing."""
    width = shape["n"] * widening(shape["act"])
    tiles = shape["b"] * cdiv(shape["m"], config["BLOCK_M"]) * cdiv(width, config["BLOCK_N"])
    return (
        config["SPLIT_K"] * config["BLOCK_K"] <= shape["k"]
        and config["SPLIT_K"] * tiles <= _WAVES * hardware.cores
        and not config.get("APPROX")
    )


gemm = BuiltinTemplate(
    name="gemm",
    version=1,
    revisions={"xpu": 1, "hip": 1},
    shape={
        "m": int,
        "n": int,
        "k": int,
        "b": Key(int, 1),
        "layout": Key(str, "nt", choices=("nt", "nn", "tn", "tt")),
        "bias": Key(int, 0, choices=(0, 1)),
        "act": Key(str, "none", choices=tuple(ACTIVATIONS)),
        "residual": Key(int, 0, choices=(0, 1)),
        "pre": Key(str, "none", choices=PRE),
        "scales": Key(str, "none", choices=("none", "tensor", "row")),
        "dtype": Key(str, "bf16", choices=tuple(OPERANDS)),
        "out": Key(str, same_as="dtype", choices=tuple(OUTPUTS)),
    },
    short_form=("m", "n", "k"),
    example={"m": 96, "n": 128, "k": 128, "bias": 1, "act": "gelu_tanh"},
    derive=_derive,
    check_shape=_check_shape,
    **Planner("gemm", _legal, cost.clocks, _splits).fields(),
    host_knobs=("PERSISTENT", "SPLIT_K"),
    inputs=samples.inputs,
    launch=launch,
    reference=reference,
    sample=samples.some_rows,
    flops=lambda s: 2 * s["b"] * s["m"] * s["n"] * widening(s["act"]) * s["k"],
    bytes=cost.traffic,
    peers=peers,
)
