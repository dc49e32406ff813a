"""Checks `fused_gemm`'s arguments, before any launch."""

from collections.abc import Collection, Sequence

import torch
from torch import Tensor

from tuner_kernels.common.dtypes import ALL_NAMES, NAMES
from tuner_kernels.gemm.fusion import Fusion, widening
from tuner_kernels.gemm.reference import ACTIVATIONS

PRE = ("none", "exp")
# With more terms than this, a sum of int8 products can overflow 32 bits.
MOST_INT8_TERMS = 2**17 - 1


def check(a: Tensor, b: Tensor, fusion: Fusion) -> None:
    _one_of("act", fusion.act, ACTIVATIONS)
    _one_of("pre", fusion.pre, PRE)
    _check_dtypes(a, b, fusion)
    _check_sizes(a, b, fusion)


def _one_of(name: str, value: str, choices: Collection[str]) -> None:
    if value not in choices:
        raise ValueError(f"{name} is {value!r}: use one of {', '.join(choices)}")


def _check_dtypes(a: Tensor, b: Tensor, fusion: Fusion) -> None:
    if a.dtype not in ALL_NAMES or a.dtype == torch.int32:
        raise TypeError(f"a is {a.dtype}: use bfloat16, float16, float32, float8_e4m3fn, float8_e5m2 or int8")
    if ALL_NAMES.get(b.dtype) != ALL_NAMES[a.dtype]:
        raise TypeError(f"b is {b.dtype} and a is {a.dtype}: they must match")
    if fusion.pre != "none" and a.dtype not in NAMES:
        raise TypeError(f"pre={fusion.pre!r} cannot be applied to {a.dtype}: use bfloat16, float16 or float32")
    if fusion.out_dtype == torch.int32:
        fused = (fusion.bias, fusion.residual, fusion.scale_a, fusion.scale_b)
        if a.dtype != torch.int8 or fusion.act != "none" or any(x is not None for x in fused):
            raise TypeError("out_dtype int32 is for a plain int8 product: use bfloat16, float16 or float32")
    elif fusion.out_dtype not in NAMES:
        raise TypeError(f"out_dtype is {fusion.out_dtype}: use bfloat16, float16 or float32")
    if fusion.bias is not None and fusion.bias.dtype not in NAMES:
        raise TypeError(f"bias is {fusion.bias.dtype}: use bfloat16, float16 or float32")
    if fusion.residual is not None and fusion.residual.dtype != fusion.out_dtype:
        raise TypeError(f"residual is {fusion.residual.dtype} and the output is {fusion.out_dtype}: they must match")
    for name, scale in (("scale_a", fusion.scale_a), ("scale_b", fusion.scale_b)):
        if scale is not None and scale.dtype != torch.float32:
            raise TypeError(f"{name} is {scale.dtype}: use float32")


def _check_sizes(a: Tensor, b: Tensor, fusion: Fusion) -> None:
    if a.dim() < 1 or b.dim() < 2 or a.shape[-1] != b.shape[-2]:
        raise ValueError(f"a is {list(a.shape)} and b is {list(b.shape)}: they must be [..., m, k] and [k, n]")
    if b.dim() > 2 and a.shape[:-2] != b.shape[:-2]:
        raise ValueError(f"a is {list(a.shape)} and b is {list(b.shape)}: a batched b needs a's leading dimensions")
    (*rows, k), (*batch, _, width) = a.shape, b.shape
    if a.dtype == torch.int8 and k > MOST_INT8_TERMS:
        raise ValueError(f"k is {k}, and an int8 sum of over {MOST_INT8_TERMS} terms can overflow: split it")
    if width % widening(fusion.act):
        raise ValueError(f"b is {list(b.shape)}: for swiglu it must be [k, 2n], with the gate's columns first")
    if fusion.bias is not None and fusion.bias.shape != (width,):
        raise ValueError(f"bias is {list(fusion.bias.shape)}: it must be [{width}], one value for each column")
    out = (*rows, width // widening(fusion.act))
    if fusion.residual is not None and fusion.residual.shape != out:
        raise ValueError(f"residual is {list(fusion.residual.shape)}: it must have the output's shape, {list(out)}")
    _check_scale("scale_a", fusion.scale_a, "row of a", [(*rows, 1), tuple(rows)])
    _check_scale("scale_b", fusion.scale_b, "column of b", [(*batch, 1, width), (*batch, width), (1, width), (width,)])


def _check_scale(name: str, scale: Tensor | None, each: str, shapes: Sequence[tuple[int, ...]]) -> None:
    if scale is not None and scale.numel() != 1 and not any(scale.shape == shape for shape in shapes):
        raise ValueError(f"{name} is {list(scale.shape)}: give one value, or one for each {each}, as {list(shapes[0])}")
