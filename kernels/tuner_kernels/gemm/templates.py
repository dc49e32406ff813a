"""The `gemm` template: its shape keys, and the random inputs that a search measures and checks it on."""

from typing import Any

import torch
from torch import Tensor

from tuner_kernels.common.dtypes import DTYPES, OPERANDS, OUTPUTS, itemsize
from tuner_kernels.gemm import configs, cost, scales
from tuner_kernels.gemm.launch import Fusion, columns_per_output, launch
from tuner_kernels.gemm.reference import ACTIVATIONS, baselines, reference
from tuner_kernels.template import Key, Shape, sampled_rows
from tuner_kernels.version import BuiltinTemplate

PRE_OPS = ("none", "exp")
# With a larger k, a sum of int8 products can overflow 32 bits.
MAX_INT8_K = 2**17 - 1

# The standard deviation of quantised inputs, which fills the range of an 8-bit type.
_QUANTISED_STD = 28.0
# That of int8 inputs with no scale, whose sums must stay small enough for an fp16 output.
_UNSCALED_STD = 2.0


def _derive(given: Shape) -> Shape:
    """Fill in the output dtype, and write the layout as the op would for the same call."""
    dtype = given.get("dtype", "bf16")
    out = dtype if dtype in DTYPES else "fp32" if dtype == "tf32" else "bf16"
    # An operand of one row has the same strides in both orders, and the op calls it row-major.
    orders = zip(given.get("layout", "nt"), (given.get("m"), given.get("k")), strict=True)
    return {"out": out} | given | {"layout": "".join("n" if rows == 1 else order for order, rows in orders)}


def _check_shape(shape: Shape) -> None:
    dtype = shape["dtype"]
    if shape["pre"] != "none" and itemsize(dtype) == 1:
        raise ValueError(f"pre={shape['pre']} cannot be applied to {dtype}: use bf16, fp16, fp32 or tf32")
    if shape["scales"] == "block" and dtype != "fp8":
        raise ValueError(f"scales=block is for fp8, and dtype is {dtype}: use dtype=fp8")
    fused = shape["bias"] or shape["residual"] or shape["act"] != "none" or shape["scales"] != "none"
    if shape["out"] == "int32" and (dtype != "int8" or fused):
        raise ValueError("out=int32 is for a plain int8 product: use bf16, fp16 or fp32")
    if dtype == "int8" and shape["k"] > MAX_INT8_K:
        raise ValueError(f"an int8 sum of over {MAX_INT8_K} terms can overflow: use a smaller k")


def _inputs(shape: Shape, device: torch.device) -> tuple[Tensor, Tensor, Fusion]:
    """Make random inputs whose product has unit variance, where the activation and the bias both affect the result."""
    dtype, out = OPERANDS[shape["dtype"]], OUTPUTS[shape["out"]]
    batch, m, n, k = shape["b"], shape["m"], shape["n"], shape["k"]
    width, scaled = n * columns_per_output(shape["act"]), shape["scales"] != "none"
    by_block = shape["scales"] == "block"

    def normal(dtype: torch.dtype, *sizes: int, std: float = 1.0) -> Tensor:
        drawn = torch.empty(sizes, dtype=dtype if dtype.itemsize > 1 else torch.float16, device=device).normal_(std=std)
        return drawn.new_empty(sizes, dtype=dtype).copy_(drawn) if dtype.itemsize == 1 else drawn

    def operand(rows: int, cols: int, order: str, std: float, *count: int) -> tuple[Tensor, Tensor | None]:
        stored_std = std
        if dtype.itemsize == 1 and (scaled or out == torch.int32):
            stored_std = _QUANTISED_STD
        elif dtype == torch.int8:
            stored_std = _UNSCALED_STD
        x = normal(dtype, batch, *((cols, rows) if order == "t" else (rows, cols)), std=stored_std)
        if by_block:
            # Column by column, as cuBLAS takes them, and as a checkpoint's scales are for `weight.T`.
            scale = torch.empty((batch, *reversed(count)), device=device).mT
        else:
            scale = torch.empty((batch, *count) if shape["scales"] == "row" else (), device=device)
        drawn = scale.uniform_(0.5 * std / stored_std, 1.5 * std / stored_std) if scaled else None
        return x.mT if order == "t" else x, drawn

    depth = scales.blocks(k) if by_block else 1
    a, scale_a = operand(m, k, shape["layout"][0], 1.0, m, depth)
    b, scale_b = operand(k, width, shape["layout"][1], k**-0.5, depth, scales.blocks(width) if by_block else width)
    bias = normal(dtype if dtype.itemsize > 1 else out, width) if shape["bias"] else None
    residual = normal(out, batch, m, n) if shape["residual"] else None
    tf32 = shape["dtype"] == "tf32"
    return a, b, Fusion(out, shape["act"], shape["pre"], tf32, bias, residual, scale_a, scale_b, by_block)


def _sample(a: Tensor, b: Tensor, fusion: Fusion) -> tuple[tuple[Any, ...], Any]:
    """Return the reference's inputs for some of the rows, and a function that selects those rows of the output."""
    rows = sampled_rows(a.shape[1], a.device)

    def select(x: Any) -> Any:
        return x if x is None or not x.dim() else x.index_select(1, rows)

    return (select(a), b, fusion._replace(residual=select(fusion.residual), scale_a=select(fusion.scale_a))), select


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
        "pre": Key(str, "none", choices=PRE_OPS),
        "scales": Key(str, "none", choices=scales.KINDS),
        "dtype": Key(str, "bf16", choices=tuple(OPERANDS)),
        "out": Key(str, same_as="dtype", choices=tuple(OUTPUTS)),
    },
    length_keys=("m",),
    short_form=("m", "n", "k"),
    example={"m": 96, "n": 128, "k": 128, "bias": 1, "act": "gelu_tanh"},
    derive=_derive,
    check_shape=_check_shape,
    **configs.GEMM.template_fields(),
    host_knobs=("PERSISTENT", "SPLIT_K"),
    inputs=_inputs,
    launch=launch,
    reference=reference,
    sample=_sample,
    flops=lambda s: 2 * s["b"] * s["m"] * s["n"] * columns_per_output(s["act"]) * s["k"],
    bytes=cost.memory_bytes,
    peers=baselines,
)

TEMPLATES = (gemm,)
