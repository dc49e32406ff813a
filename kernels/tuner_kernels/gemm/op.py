"""`fused_gemm`: checks its arguments, works out the call's shape, and launches through the `gemm` template."""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from tuner_kernels.backends import allows_tf32
from tuner_kernels.common.dtypes import ALL_NAMES, NAMES
from tuner_kernels.gemm import scales
from tuner_kernels.gemm.backward import differentiable_gemm
from tuner_kernels.gemm.launch import Fusion, columns_per_output, is_transposed
from tuner_kernels.gemm.reference import ACTIVATIONS, reference
from tuner_kernels.gemm.scales import ScaleArgument, blocks
from tuner_kernels.gemm.templates import MAX_INT8_K, PRE_OPS, gemm
from tuner_kernels.runtime import autocast, dispatch, plans, tracing
from tuner_kernels.template import Shape


@plans.planned()
def fused_gemm(
    a: Tensor,
    b: Tensor,
    *,
    bias: Tensor | None = None,
    act: str = "none",
    residual: Tensor | None = None,
    pre: str = "none",
    scale_a: Tensor | None = None,
    scale_b: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    config: dispatch.ConfigOverride = None,
) -> Tensor:
    """Compute act(pre(a) @ b * scale_a * scale_b + bias) + residual.

    a is [..., m, k]. b is [k, n] with any strides, so a Linear passes `weight.T`; b may also have a's leading
    dimensions. For swiglu b is [k, 2n], gate first. A scale is one fp32 value, or one for each row of a or column of b.
    fp8 operands may instead have block scales: [..., m, k / 128] for a, and [k / 128, n / 128] for b.
    With 16-bit or 32-bit operands, every tensor has a gradient.
    """
    dispatch.check_not_none(a=a, b=b)
    needs_grad = dispatch.check_device(a=a, b=b, bias=bias, residual=residual, scale_a=scale_a, scale_b=scale_b)
    if dtype := autocast.dtype_for(a):
        a, b = autocast.cast(dtype, a, b)
        if residual is not None and residual.dtype in NAMES:
            # The dtype of `F.linear(...) + residual`.
            out_dtype = out_dtype or (dtype if residual.dtype == dtype else torch.float32)
            (residual,) = autocast.cast(out_dtype, residual)
    out_dtype = out_dtype or (a.dtype if a.dtype in NAMES else torch.bfloat16)
    _check_arguments(a, b, fusion := Fusion(out_dtype, act, pre, False, bias, residual, scale_a, scale_b))
    if needs_grad:
        if a.dtype not in NAMES:
            raise NotImplementedError(
                f"{needs_grad} requires a gradient, and a GEMM in {a.dtype} has no backward pass: "
                "use torch.no_grad(), or operands in bfloat16, float16 or float32"
            )
        return differentiable_gemm(a, b, fusion, dispatch.serialize_config(config))
    return torch.ops.tuner.gemm(
        a, b, out_dtype, act, pre, bias, residual, scale_a, scale_b, dispatch.serialize_config(config)
    )


def _run(
    a: Tensor,
    b: Tensor,
    out_dtype: torch.dtype,
    act: str,
    pre: str,
    bias: Tensor | None,
    residual: Tensor | None,
    scale_a: Tensor | None,
    scale_b: Tensor | None,
    config: str | None,
) -> Tensor:
    """Implement torch.ops.tuner.gemm. Leading dimensions are flattened into m, or into the batch if b has them too."""
    (*rows, k), width = a.shape, b.shape[-1]
    n, batch = width // columns_per_output(act), (b.shape[:-2].numel(),) if b.dim() > 2 else ()
    m = rows[-1] if batch else a.shape[:-1].numel()
    by_block = scales.are_by_block(_scale_arguments(a, b, scale_a, scale_b))
    if flattened := a.dim() != b.dim() or a.dim() > 3:
        a, b = a.reshape(*batch, m, k), b.reshape(*batch, k, width)
        residual = None if residual is None else residual.reshape(*batch, m, n)
    tf32 = a.dtype == torch.float32 and tracing.setting(allows_tf32, a.device)
    if 0 in (*batch, m, n, k):
        # The product is empty or zero, whatever its scales.
        out = reference(a, b, Fusion(out_dtype, act, pre, tf32, bias, residual, None, None)).contiguous()
    else:
        depth, across = (blocks(k), blocks(width)) if by_block else (1, width)
        scale_a, scale_b = _reshape_scale(scale_a, *batch, m, depth), _reshape_scale(scale_b, *batch, depth, across)
        fusion = Fusion(out_dtype, act, pre, tf32, bias, residual, scale_a, scale_b, by_block)
        out = dispatch.run(gemm, _shape_of(a, b, fusion), config, a, b, fusion)
    return out.view(*rows, n) if flattened else out


def _reshape_scale(scale: Tensor | None, *sizes: int) -> Tensor | None:
    """Reshape a scale to a scalar, or to `sizes`, with a batch axis of one if the batches share it."""
    if scale is None:
        return None
    return scale.reshape(() if scale.numel() == 1 else (-1,) * (len(sizes) - 2) + sizes[-2:])


def _shape_of(a: Tensor, b: Tensor, fusion: Fusion) -> Shape:
    """Return the call's shape, as the tables key it."""
    (*outer, m, k), ranks = a.shape, [x.dim() for x in (fusion.scale_a, fusion.scale_b) if x is not None]
    return {
        "m": m,
        "n": b.shape[-1] // columns_per_output(fusion.act),
        "k": k,
        "b": outer[0] if outer else 1,
        "layout": "nt"[is_transposed(a)] + "nt"[is_transposed(b)],
        "bias": int(fusion.bias is not None),
        "act": fusion.act,
        "residual": int(fusion.residual is not None),
        "pre": fusion.pre,
        "scales": "block" if fusion.block_scales else "row" if any(ranks) else "tensor" if ranks else "none",
        "dtype": "tf32" if fusion.tf32 else ALL_NAMES[a.dtype],
        "out": ALL_NAMES[fusion.out_dtype],
    }


def _fake(a: Tensor, b: Tensor, out_dtype: torch.dtype, act: str, *options: Any) -> Tensor:
    return a.new_empty((*a.shape[:-1], b.shape[-1] // columns_per_output(act)), dtype=out_dtype)


def _check_arguments(a: Tensor, b: Tensor, fusion: Fusion) -> None:
    _check_choice("act", fusion.act, ACTIVATIONS)
    _check_choice("pre", fusion.pre, PRE_OPS)
    _check_dtypes(a, b, fusion)
    _check_sizes(a, b, fusion)


def _check_choice(name: str, value: str, choices: Collection[str]) -> None:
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


def _check_sizes(a: Tensor, b: Tensor, fusion: Fusion) -> None:
    if a.dim() < 1 or b.dim() < 2 or a.shape[-1] != b.shape[-2]:
        raise ValueError(f"a is {list(a.shape)} and b is {list(b.shape)}: they must be [..., m, k] and [k, n]")
    if b.dim() > 2 and a.shape[:-2] != b.shape[:-2]:
        raise ValueError(f"a is {list(a.shape)} and b is {list(b.shape)}: a batched b needs a's leading dimensions")
    (*rows, k), width = a.shape, b.shape[-1]
    if a.dtype == torch.int8 and k > MAX_INT8_K:
        raise ValueError(f"k is {k}, and an int8 sum of over {MAX_INT8_K} terms can overflow: split it")
    if width % columns_per_output(fusion.act):
        raise ValueError(f"b is {list(b.shape)}: for swiglu it must be [k, 2n], with the gate's columns first")
    if fusion.bias is not None and fusion.bias.shape != (width,):
        raise ValueError(f"bias is {list(fusion.bias.shape)}: it must be [{width}], one value for each column")
    out = (*rows, width // columns_per_output(fusion.act))
    if fusion.residual is not None and fusion.residual.shape != out:
        raise ValueError(f"residual is {list(fusion.residual.shape)}: it must have the output's shape, {list(out)}")
    scales.check(_scale_arguments(a, b, fusion.scale_a, fusion.scale_b), a.dtype)


def _scale_arguments(a: Tensor, b: Tensor, scale_a: Tensor | None, scale_b: Tensor | None) -> list[ScaleArgument]:
    (*rows, k), (*batch, _, width) = a.shape, b.shape
    columns, grid = [(*batch, 1, width), (*batch, width), (1, width), (width,)], (blocks(k), blocks(width))
    return [
        ScaleArgument("scale_a", scale_a, "row of a", [(*rows, 1), tuple(rows)], [(*rows, blocks(k))]),
        ScaleArgument("scale_b", scale_b, "column of b", columns, [(*batch, *grid), grid]),
    ]


dispatch.register_op("gemm", _run, _fake)
