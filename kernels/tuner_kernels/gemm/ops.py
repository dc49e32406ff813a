"""`fused_gemm`."""

from typing import Any

import torch
from torch import Tensor

from tuner_kernels.backends import allows_tf32
from tuner_kernels.common.dtypes import ALL_NAMES, NAMES
from tuner_kernels.gemm import arguments
from tuner_kernels.gemm.fusion import Fusion, widening
from tuner_kernels.gemm.launch import transposed
from tuner_kernels.gemm.reference import reference
from tuner_kernels.gemm.template import gemm
from tuner_kernels.runtime import dispatch
from tuner_kernels.template import Shape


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
    config: dispatch.Forced = None,
) -> Tensor:
    """act(pre(a) @ b * scale_a * scale_b + bias) + residual.

    a is [..., m, k] and b is [k, n] with any strides, so a Linear passes `weight.T`; or b has a's leading dimensions.
    For swiglu b is [k, 2n], gate first. A scale is one fp32 value, or one for each row of a or column of b.
    """
    if a is None or b is None:
        raise TypeError("a and b must be tensors, not None")
    dispatch.check_placement(a=a, b=b, bias=bias, residual=residual, scale_a=scale_a, scale_b=scale_b)
    out_dtype = out_dtype or (a.dtype if a.dtype in NAMES else torch.bfloat16)
    arguments.check(a, b, Fusion(out_dtype, act, pre, False, bias, residual, scale_a, scale_b))
    return torch.ops.tuner.gemm(a, b, out_dtype, act, pre, bias, residual, scale_a, scale_b, dispatch.as_text(config))


def _run(
    a: Tensor, b: Tensor, out_dtype: torch.dtype, act: str, pre: str, bias: Tensor | None, residual: Tensor | None,
    scale_a: Tensor | None, scale_b: Tensor | None, config: str | None,
) -> Tensor:  # fmt: skip
    (*rows, k), width = a.shape, b.shape[-1]
    n, batch = width // widening(act), (b.shape[:-2].numel(),) if b.dim() > 2 else ()
    m = rows[-1] if batch else a.shape[:-1].numel()
    if folded := a.dim() != b.dim() or a.dim() > 3:
        a, b = a.reshape(*batch, m, k), b.reshape(*batch, k, width)
        residual = None if residual is None else residual.reshape(*batch, m, n)
    tf32 = a.dtype == torch.float32 and allows_tf32(a.device)
    scales = _spread(scale_a, *batch, m, 1), _spread(scale_b, *batch, 1, width)
    fusion = Fusion(out_dtype, act, pre, tf32, bias, residual, *scales)
    if 0 in (*batch, m, n, k):
        out = reference(a, b, fusion).contiguous()
    else:
        out = dispatch.run(gemm, _key(a, b, fusion), config, a, b, fusion)
    return out.view(*rows, n) if folded else out


def _spread(scale: Tensor | None, *sizes: int) -> Tensor | None:
    """A scale that the batches share gets a batch axis of one."""
    if scale is None or 0 in sizes:
        return None
    return scale.reshape(() if scale.numel() == 1 else (-1,) * (len(sizes) - 2) + sizes[-2:])


def _key(a: Tensor, b: Tensor, fusion: Fusion) -> Shape:
    (*outer, m, k), scales = a.shape, [x.dim() for x in (fusion.scale_a, fusion.scale_b) if x is not None]
    return {
        "m": m,
        "n": b.shape[-1] // widening(fusion.act),
        "k": k,
        "b": outer[0] if outer else 1,
        "layout": "nt"[transposed(a)] + "nt"[transposed(b)],
        "bias": int(fusion.bias is not None),
        "act": fusion.act,
        "residual": int(fusion.residual is not None),
        "pre": fusion.pre,
        "scales": "row" if any(scales) else "tensor" if scales else "none",
        "dtype": "tf32" if fusion.tf32 else ALL_NAMES[a.dtype],
        "out": ALL_NAMES[fusion.out_dtype],
    }


def _fake(a: Tensor, b: Tensor, out_dtype: torch.dtype, act: str, *options: Any) -> Tensor:
    return a.new_empty((*a.shape[:-1], b.shape[-1] // widening(act)), dtype=out_dtype)


dispatch.define("gemm", _run, _fake)
