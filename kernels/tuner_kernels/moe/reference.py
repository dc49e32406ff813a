"""The grouped GEMM and the layer in torch: the references that check accuracy, and the baselines for speed."""

import torch
from torch import Tensor

from tuner_kernels.gemm import scales
from tuner_kernels.gemm.quantize import fake_quantize
from tuner_kernels.gemm.reference import ACTIVATIONS, Baselines, compiled
from tuner_kernels.moe.launch import GATES, Weights

_GROUPED_MM_ALIGNMENT = 16


def grouped_reference(
    a: Tensor, weights: Weights, offsets: Tensor, scale_a: Tensor | None, out_dtype: torch.dtype
) -> Tensor:
    """Compute the grouped GEMM in plain torch, at about its inputs' precision. A float64 result is not rounded."""
    dtype = torch.bfloat16 if a.element_size() == 1 else a.dtype
    if scale_a is not None:
        a = scales.apply_blocks(a, scale_a, 1) if weights.by_block else a.to(scale_a.dtype) * scale_a
    groups = a.to(dtype).tensor_split(offsets.tolist())[:-1]
    out = torch.cat([rows @ _matrix(weights, expert, dtype) for expert, rows in enumerate(groups)])
    return out if dtype == torch.float64 else out.to(out_dtype)


def layer_reference(
    x: Tensor, gate_up: Weights, down: Weights, topk_weights: Tensor, topk_ids: Tensor, act: str
) -> Tensor:
    """Compute the layer in plain torch, one expert at a time, in x's dtype."""

    def product(a: Tensor, weights: Weights, expert: int) -> Tensor:
        return (a if weights.scale is None else fake_quantize(a, weights.by_block)) @ _matrix(weights, expert, x.dtype)

    out = torch.zeros_like(x, dtype=torch.promote_types(x.dtype, torch.float32))
    for expert in topk_ids[(topk_ids >= 0) & (topk_ids < len(gate_up.b))].unique().tolist():
        tokens, choices = (topk_ids == expert).nonzero(as_tuple=True)
        y = product(_gated(product(x[tokens], gate_up, expert), act), down, expert)
        out.index_add_(0, tokens, y.to(out.dtype) * topk_weights[tokens, choices, None].to(out.dtype))
    return out.to(x.dtype)


def grouped_baselines(
    a: Tensor, weights: Weights, offsets: Tensor, scale_a: Tensor | None, out_dtype: torch.dtype
) -> Baselines:
    """Return torch's own grouped GEMM, where it has one."""
    if scale_a is not None or out_dtype != a.dtype or not _has_grouped_mm(weights):
        return {}
    return {"_grouped_mm": lambda: torch._grouped_mm(a, weights.b, offsets)}


def layer_baselines(
    x: Tensor, gate_up: Weights, down: Weights, topk_weights: Tensor, topk_ids: Tensor, act: str
) -> Baselines:
    """Return the same layer on torch's grouped GEMM, where torch has one. torch compiles that only in bf16."""
    if not (_has_grouped_mm(gate_up) and _has_grouped_mm(down)):
        return {}
    inputs, fast = (x, gate_up.b, down.b, topk_weights, topk_ids, act), compiled(_grouped_mm_layer)
    found: Baselines = {"eager": lambda: _grouped_mm_layer(*inputs)}
    return found | {"compiled": lambda: fast(*inputs)} if x.dtype == torch.bfloat16 else found


def _has_grouped_mm(weights: Weights) -> bool:
    row_bytes = (size * weights.b.element_size() for size in weights.b.shape[1:])
    return weights.scale is None and not any(each % _GROUPED_MM_ALIGNMENT for each in row_bytes)


def _grouped_mm_layer(x: Tensor, gate_up: Tensor, down: Tensor, weights: Tensor, ids: Tensor, act: str) -> Tensor:
    experts, local = len(gate_up), ids >= 0
    in_order, order = ids.where(local, experts).flatten().sort()
    offsets = torch.searchsorted(in_order, torch.arange(experts, device=x.device), right=True, out_int32=True)
    hidden = _gated(torch._grouped_mm(x[order // ids.shape[1]], gate_up, offsets), act)
    rows = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=x.device))
    y = torch._grouped_mm(hidden, down, offsets)[rows.view_as(ids)]
    return (y * weights[..., None]).where(local[..., None], 0).sum(1).to(x.dtype)


def _gated(x: Tensor, act: str) -> Tensor:
    gate, up = x.chunk(2, -1)
    return ACTIVATIONS[GATES[act]](gate) * up


def _matrix(weights: Weights, expert: int, dtype: torch.dtype) -> Tensor:
    """Return one expert's matrix, scaled."""
    b, scale = weights.b[expert], weights.scale
    if scale is not None:
        scale = scale[min(expert, len(scale) - 1)].to(torch.promote_types(dtype, torch.float32))
        b = scales.apply_blocks(b, scale, scales.BLOCK) if weights.by_block else b.to(scale.dtype) * scale
    return b.to(dtype)
