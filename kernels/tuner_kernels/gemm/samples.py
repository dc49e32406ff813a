"""Random inputs for a GEMM's shape key. Products come out at unit size, where activations bend and a bias matters."""

from typing import Any

import torch
from torch import Tensor

from tuner_kernels.common.dtypes import OPERANDS, OUTPUTS
from tuner_kernels.gemm.fusion import Fusion, widening
from tuner_kernels.sampling import sampled_rows
from tuner_kernels.template import Shape

# Fills the range of an 8-bit type.
_QUANTISED_STD = 28.0
# Integers with no scale to shrink them stay small enough for an fp16 output.
_UNSCALED_STD = 2.0


def inputs(shape: Shape, device: torch.device) -> tuple[Tensor, Tensor, Fusion]:
    dtype, out = OPERANDS[shape["dtype"]], OUTPUTS[shape["out"]]
    batch, m, n, k = shape["b"], shape["m"], shape["n"], shape["k"]
    width, scaled = n * widening(shape["act"]), shape["scales"] != "none"

    def normal(dtype: torch.dtype, *sizes: int, std: float = 1.0) -> Tensor:
        drawn = torch.empty(sizes, dtype=dtype if dtype.itemsize > 1 else torch.float16, device=device).normal_(std=std)
        return torch.empty_like(drawn, dtype=dtype).copy_(drawn) if dtype.itemsize == 1 else drawn

    def operand(rows: int, cols: int, order: str, std: float, *scales: int) -> tuple[Tensor, Tensor | None]:
        stored = std
        if dtype.itemsize == 1 and (scaled or out == torch.int32):
            stored = _QUANTISED_STD
        elif dtype == torch.int8:
            stored = _UNSCALED_STD
        x = normal(dtype, batch, *((cols, rows) if order == "t" else (rows, cols)), std=stored)
        scale = torch.empty((batch, *scales) if shape["scales"] == "row" else (), device=device)
        return x.mT if order == "t" else x, scale.uniform_(0.5 * std / stored, 1.5 * std / stored) if scaled else None

    a, scale_a = operand(m, k, shape["layout"][0], 1.0, m, 1)
    b, scale_b = operand(k, width, shape["layout"][1], k**-0.5, 1, width)
    bias = normal(dtype if dtype.itemsize > 1 else out, width) if shape["bias"] else None
    residual = normal(out, batch, m, n) if shape["residual"] else None
    return a, b, Fusion(out, shape["act"], shape["pre"], shape["dtype"] == "tf32", bias, residual, scale_a, scale_b)


def some_rows(a: Tensor, b: Tensor, fusion: Fusion) -> tuple[tuple[Any, ...], Any]:
    rows = sampled_rows(a.shape[1], a.device)

    def pick(x: Any) -> Any:
        return x if x is None or not x.dim() else x.index_select(1, rows)

    return (pick(a), b, fusion._replace(residual=pick(fusion.residual), scale_a=pick(fusion.scale_a))), pick
