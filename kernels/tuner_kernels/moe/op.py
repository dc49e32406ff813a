"""`grouped_gemm` and `fused_moe`: check their arguments, work out the call's shape, and launch their templates."""

from typing import Any

import torch
from torch import Tensor

from tuner_kernels.common.dtypes import ALL_NAMES, NAMES
from tuner_kernels.gemm import scales
from tuner_kernels.gemm.launch import is_transposed
from tuner_kernels.gemm.scales import ScaleArgument, blocks
from tuner_kernels.moe import templates
from tuner_kernels.moe.launch import GATES, Weights
from tuner_kernels.runtime import autocast, dispatch, plans
from tuner_kernels.template import Shape

_INDEX_DTYPES = (torch.int32, torch.int64)


@plans.planned()
def grouped_gemm(
    a: Tensor,
    b: Tensor,
    offsets: Tensor,
    *,
    scale_a: Tensor | None = None,
    scale_b: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    config: dispatch.ConfigOverride = None,
) -> Tensor:
    """Multiply each group of a's rows by its own matrix, as `torch._grouped_mm` does.

    a is [rows, k], b is [experts, k, n], and `offsets` holds the row at which each expert's group ends. Rows past the
    last group are left unwritten. fp8 operands need fp32 scales: by tensor, by row of a and column of b, or by block.
    """
    dispatch.check_not_none(a=a, b=b, offsets=offsets)
    dispatch.check_device_and_grad(a=a, b=b, offsets=offsets, scale_a=scale_a, scale_b=scale_b)
    a, b = autocast.cast(autocast.dtype_for(a), a, b)
    if a.dim() != 2 or b.dim() != 3 or a.shape[1] != b.shape[1]:
        raise ValueError(f"a is {list(a.shape)} and b is {list(b.shape)}: they must be [rows, k] and [experts, k, n]")
    if offsets.shape != b.shape[:1]:
        raise ValueError(f"offsets is {list(offsets.shape)}: it must be [{len(b)}], the end of each expert's rows")
    templates.check_limits(len(b), 1, *a.shape, b.shape[2])
    _check_index("offsets", offsets)
    if a.dtype not in NAMES and not _is_fp8(a):
        raise TypeError(f"a is {a.dtype}: use bfloat16, float16, float32, float8_e4m3fn or float8_e5m2")
    if ALL_NAMES.get(b.dtype) != ALL_NAMES[a.dtype]:
        raise TypeError(f"b is {b.dtype} and a is {a.dtype}: they must match")
    if (out_dtype := out_dtype or (a.dtype if a.dtype in NAMES else torch.bfloat16)) not in NAMES:
        raise TypeError(f"out_dtype is {out_dtype}: use bfloat16, float16 or float32")
    _check_scales(_grouped_scales(a, b, scale_a, scale_b), b)
    return torch.ops.tuner.grouped_gemm(a, b, offsets, scale_a, scale_b, out_dtype, dispatch.serialize_config(config))


@plans.planned()
def fused_moe(
    x: Tensor,
    w_gate_up: Tensor,
    w_down: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    *,
    act: str = "swiglu",
    scale_gate_up: Tensor | None = None,
    scale_down: Tensor | None = None,
    config: dispatch.ConfigOverride = None,
) -> Tensor:
    """Run each token through the gated MLPs of its chosen experts, and return the weighted sum.

    x is [tokens, h], w_gate_up is [experts, 2i, h] with the gate first, and w_down is [experts, h, i]. `topk_weights`
    and `topk_ids` are [tokens, top_k]. An id outside [0, experts), such as -1, adds nothing. fp8 weights need fp32
    scales: by expert, by row or by 128 x 128 block. The activations are then quantised to fp8 too.
    """
    given = {"x": x, "w_gate_up": w_gate_up, "w_down": w_down, "topk_weights": topk_weights, "topk_ids": topk_ids}
    dispatch.check_not_none(**given)
    dispatch.check_device_and_grad(**given, scale_gate_up=scale_gate_up, scale_down=scale_down)
    x, w_gate_up, w_down = autocast.cast(autocast.dtype_for(x), x, w_gate_up, w_down)
    if act not in GATES:
        raise ValueError(f"act is {act!r}: use one of {', '.join(GATES)}")
    _check_layer_sizes(x, w_gate_up, w_down, topk_weights, topk_ids)
    _check_index("topk_ids", topk_ids)
    for name, each in (("x", x), ("topk_weights", topk_weights)):
        if each.dtype not in NAMES:
            raise TypeError(f"{name} is {each.dtype}: use bfloat16, float16 or float32")
    if not (_is_fp8(w_gate_up) and _is_fp8(w_down)) and not x.dtype == w_gate_up.dtype == w_down.dtype:
        raise TypeError(f"the weights are {w_gate_up.dtype} and {w_down.dtype}: both must be x's {x.dtype}, or fp8")
    _check_scales(_layer_scales(w_gate_up, w_down, scale_gate_up, scale_down), w_down)
    return torch.ops.tuner.moe(
        x, w_gate_up, w_down, topk_weights, topk_ids, act, scale_gate_up, scale_down, dispatch.serialize_config(config)
    )


def _run_grouped(
    a: Tensor,
    b: Tensor,
    offsets: Tensor,
    scale_a: Tensor | None,
    scale_b: Tensor | None,
    out_dtype: torch.dtype,
    config: str | None,
) -> Tensor:
    """Implement torch.ops.tuner.grouped_gemm."""
    m, (experts, k, n) = len(a), b.shape
    if 0 in (m, n, k):
        return a.new_zeros((m, n), dtype=out_dtype)
    by_block = scales.are_by_block(_grouped_scales(a, b, scale_a, scale_b))
    weights = Weights(b, scale_b if by_block else _by_column(scale_b), by_block)
    if scale_a is not None and not by_block:
        scale_a = scale_a.reshape(-1, 1)
    shape = {"m": m, "n": n, "k": k, "experts": experts, "layout": "nt" if is_transposed(b) else "nn"}
    shape |= _dtype_keys(out_dtype, weights)
    return dispatch.run(templates.grouped, shape, config, a, weights, offsets, scale_a, out_dtype)


def _run_layer(
    x: Tensor,
    w_gate_up: Tensor,
    w_down: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    act: str,
    scale_gate_up: Tensor | None,
    scale_down: Tensor | None,
    config: str | None,
) -> Tensor:
    """Implement torch.ops.tuner.moe."""
    (tokens, top_k), (experts, h, i) = topk_ids.shape, w_down.shape
    if 0 in (tokens, top_k, h, i):
        return x.new_zeros(x.shape)
    by_block = scales.are_by_block(_layer_scales(w_gate_up, w_down, scale_gate_up, scale_down))

    def transposed(w: Tensor, scale: Tensor | None) -> Weights:
        scale = scale.transpose(1, 2) if by_block and scale is not None else _by_column(scale)
        return Weights(w.transpose(1, 2), scale, by_block)

    gate_up, down = transposed(w_gate_up, scale_gate_up), transposed(w_down, scale_down)
    shape = {"tokens": tokens, "h": h, "i": i, "experts": experts, "top_k": top_k, "act": act}
    shape |= _dtype_keys(x.dtype, gate_up)
    return dispatch.run(templates.layer, shape, config, x, gate_up, down, topk_weights, topk_ids, act)


def _by_column(scale: Tensor | None) -> Tensor | None:
    """Reshape the experts' scales so that they broadcast to [experts, 1, n]."""
    return None if scale is None else scale.reshape(len(scale) if scale.dim() else 1, 1, -1)


def _dtype_keys(out_dtype: torch.dtype, weights: Weights) -> Shape:
    scale = weights.scale
    kind = "none" if scale is None else "block" if weights.by_block else "row" if scale.shape[2] > 1 else "tensor"
    return {"scales": kind, "dtype": ALL_NAMES[weights.b.dtype], "out": NAMES[out_dtype]}


def _grouped_scales(a: Tensor, b: Tensor, scale_a: Tensor | None, scale_b: Tensor | None) -> list[ScaleArgument]:
    rows, (experts, k, n) = len(a), b.shape
    plain = [(experts, n), (experts, 1, n), (experts,), (experts, 1, 1)]
    return [
        ScaleArgument("scale_a", scale_a, "row of a", [(rows,), (rows, 1)], [(rows, blocks(k))]),
        ScaleArgument("scale_b", scale_b, "expert or each column", plain, [(experts, blocks(k), blocks(n))]),
    ]


def _layer_scales(
    w_gate_up: Tensor, w_down: Tensor, scale_gate_up: Tensor | None, scale_down: Tensor | None
) -> list[ScaleArgument]:
    def described(name: str, scale: Tensor | None, experts: int, rows: int, cols: int) -> ScaleArgument:
        plain = [(experts, rows), (experts, rows, 1), (experts,), (experts, 1, 1)]
        return ScaleArgument(name, scale, "expert or each row", plain, [(experts, blocks(rows), blocks(cols))])

    return [
        described("scale_gate_up", scale_gate_up, *w_gate_up.shape),
        described("scale_down", scale_down, *w_down.shape),
    ]


def _is_fp8(x: Tensor) -> bool:
    return ALL_NAMES.get(x.dtype) == "fp8"


def _check_index(name: str, x: Tensor) -> None:
    if x.dtype not in _INDEX_DTYPES:
        raise TypeError(f"{name} is {x.dtype}: use int32 or int64")


def _check_scales(given: list[ScaleArgument], weights: Tensor) -> None:
    for each in given:
        if each.scale is None and _is_fp8(weights):
            raise ValueError(f"{each.name} is missing: fp8 needs it")
        if each.scale is not None and not _is_fp8(weights):
            raise ValueError(f"{each.name} is for fp8, and not for {weights.dtype}: leave it out")
    scales.check(given, weights.dtype)


def _check_layer_sizes(x: Tensor, w_gate_up: Tensor, w_down: Tensor, topk_weights: Tensor, topk_ids: Tensor) -> None:
    if x.dim() != 2 or w_down.dim() != 3 or w_down.shape[1] != x.shape[1]:
        raise ValueError(
            f"x is {list(x.shape)} and w_down is {list(w_down.shape)}: they must be [tokens, h] and [experts, h, i]"
        )
    experts, h, i = w_down.shape
    if w_gate_up.shape != (experts, 2 * i, h):
        raise ValueError(f"w_gate_up is {list(w_gate_up.shape)}: it must be [experts, 2i, h], {[experts, 2 * i, h]}")
    if topk_ids.dim() != 2 or len(topk_ids) != len(x) or topk_weights.shape != topk_ids.shape:
        raise ValueError(
            f"topk_weights is {list(topk_weights.shape)} and topk_ids is {list(topk_ids.shape)}: "
            f"both must be [{len(x)}, top_k]"
        )
    templates.check_limits(experts, topk_ids.shape[1], topk_ids.numel(), h, 2 * i)


def _fake_grouped(a: Tensor, b: Tensor, offsets: Tensor, scale_a: Any, scale_b: Any, out_dtype: Any, _: Any) -> Tensor:
    return a.new_empty((a.shape[0], b.shape[2]), dtype=out_dtype)


dispatch.register_op("grouped_gemm", _run_grouped, _fake_grouped)
dispatch.register_op("moe", _run_layer, lambda x, *others: x.new_empty(x.shape))
