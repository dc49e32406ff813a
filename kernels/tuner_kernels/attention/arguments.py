"""Checks the attention ops' tensors, and converts them to what the launchers take."""

from typing import Any, overload

import torch
from torch import Tensor

from tuner_kernels.attention.inputs import Rotary
from tuner_kernels.attention.shapes import check_heads
from tuner_kernels.common.dtypes import FP8_FORMATS
from tuner_kernels.runtime.dispatch import check_device_and_grad, check_not_none, check_tensors


def check_qkv(q: Tensor, k: Tensor, v: Tensor, q_rank: int, kv_rank: int) -> None:
    """Raise unless q, k and v have these ranks, and matching dtypes, devices, heads and head sizes.

    k and v may be fp8 beside 16-bit queries.
    """
    check_not_none(q=q, k=k, v=v)
    if is_fp8(k) or is_fp8(v):
        check_device_and_grad(q=q, k=k, v=v)
        if k.dtype != v.dtype:
            raise TypeError(f"k is {k.dtype} and v is {v.dtype}: they must match")
        if q.dtype not in (torch.bfloat16, torch.float16):
            raise TypeError(f"q is {q.dtype}: with fp8 keys and values, use bfloat16, float16 or fp8")
    else:
        check_tensors(q=q, k=k, v=v)
    for name, x, rank in (("q", q, q_rank), ("k", k, kv_rank), ("v", v, kv_rank)):
        if x.dim() != rank:
            raise ValueError(f"{name} must have {rank} dimensions, the last two heads and head size, not {x.dim()}")
    if k.shape[:-1] != v.shape[:-1]:
        raise ValueError(f"k is {list(k.shape)} and v is {list(v.shape)}: only their head sizes may differ")
    if q.shape[-1] != k.shape[-1]:
        raise ValueError(f"q has head size {q.shape[-1]} and k has {k.shape[-1]}: they must match")
    check_heads({"h": q.shape[-2], "hkv": k.shape[-2], "d": q.shape[-1], "dv": v.shape[-1]})


def check_batch(b: int, **tensors: Tensor) -> None:
    """Raise ValueError unless each tensor has batch size b."""
    for name, x in tensors.items():
        if x.shape[0] != b:
            raise ValueError(f"{name} has batch size {x.shape[0]} and the queries have {b}: they must match")


def check_indices(q: Tensor, sizes: tuple[int | None, ...], **tensors: Tensor | None) -> None:
    """Raise unless each tensor that is given holds integers, is on q's device, and has these sizes (None for any)."""
    for name, x in tensors.items():
        if x is None:
            continue
        if not isinstance(x, Tensor) or x.is_floating_point() or x.dtype == torch.bool:
            raise TypeError(f"{name} must be a tensor of integers")
        if x.device != q.device:
            raise ValueError(f"{name} is on {x.device} and the queries are on {q.device}: they must match")
        if x.dim() != len(sizes) or any(s is not None and s != size for s, size in zip(sizes, x.shape, strict=False)):
            wanted = ", ".join("any" if size is None else str(size) for size in sizes)
            raise ValueError(f"{name} is {list(x.shape)}: it must be [{wanted}]")


def check_offsets(q: Tensor, cu_seqlens_q: Tensor) -> int:
    """Check the offsets of packed queries, and return the number of sequences."""
    check_not_none(cu_seqlens_q=cu_seqlens_q)
    check_indices(q, (None,), cu_seqlens_q=cu_seqlens_q)
    if cu_seqlens_q.shape[0] == 0:
        raise ValueError("cu_seqlens_q is empty: it needs one entry more than there are sequences")
    return cu_seqlens_q.shape[0] - 1


def check_new_tokens(
    q: Tensor, k: Tensor | None, v: Tensor | None, k_cache: Tensor, v_cache: Tensor, b: int | None
) -> None:
    """Raise unless the new keys and values are both None, or can be appended to these caches in place.

    They have batch size b, or are packed if b is None.
    """
    if k is None or v is None:
        if k is not v:
            raise ValueError("only one of the new keys and values is given: pass both or neither")
        return
    check_qkv(q, k, v, q_rank=q.dim(), kv_rank=3 if b is None else 4)
    if b is not None:
        check_batch(b, k=k)
    if k.dtype != k_cache.dtype and (is_fp8(k) or k_cache.dtype != torch.float8_e4m3fn):
        raise TypeError(f"the new keys are {k.dtype} and their cache is {k_cache.dtype}: they must match")
    for new, cache in ((k, k_cache), (v, v_cache)):
        if new.shape[-2:] != cache.shape[2:]:
            raise ValueError(f"new tokens have heads {list(new.shape[-2:])} and their cache {list(cache.shape[2:])}")
        if cache.stride(-1) != 1 and cache.shape[-1] > 1:
            raise ValueError("a cache is written in place, so its last dimension must have stride 1")


def check_rotary(q: Tensor, cos: Tensor | None, sin: Tensor | None, positions: int) -> None:
    """Raise unless the rotary tables are both None, or match q and cover this many positions."""
    if cos is None and sin is None:
        return
    if cos is None or sin is None or cos.dim() != 2 or cos.shape != sin.shape:
        raise ValueError("rotary_cos and rotary_sin must both be [positions, rotated channels / 2]")
    check_tensors(rotary_cos=cos, rotary_sin=sin)
    if cos.device != q.device:
        raise ValueError(f"rotary_cos is on {cos.device} and the queries are on {q.device}: they must match")
    if cos.shape[0] < positions or not 0 < 2 * cos.shape[1] <= q.shape[-1]:
        raise ValueError(
            f"rotary_cos is {list(cos.shape)}: it needs {positions} rows, and 1 to {q.shape[-1] // 2} columns"
        )


def rotary(cos: Tensor | None, sin: Tensor | None, interleaved: bool) -> Rotary | None:
    """Return the rotary tables as a contiguous Rotary, or None if there are none."""
    return None if cos is None or sin is None else Rotary(cos.contiguous(), sin.contiguous(), interleaved)


@overload
def int32(x: Tensor) -> Tensor: ...
@overload
def int32(x: Tensor | None) -> Tensor | None: ...
def int32(x: Tensor | None) -> Tensor | None:
    """Return an index tensor as contiguous int32. None stays None."""
    return None if x is None else x.to(torch.int32).contiguous()


def page_table(x: Tensor | None) -> Tensor | None:
    """Return a page table as int32, with contiguous rows. A slice of a wider table is not copied."""
    return x if x is None or (x.dtype == torch.int32 and x.stride(1) == 1) else int32(x)


def is_fp8(x: Any) -> bool:
    """Return whether x is an fp8 tensor."""
    return isinstance(x, Tensor) and x.dtype in FP8_FORMATS


def widen_fp8(q: Tensor, out: Tensor | None, *others: Tensor) -> tuple[Tensor, ...]:
    """Return q and the other tensors, with any in fp8 converted to q's dtype. The conversion is exact.

    An fp8 q first becomes bf16, as in FlashAttention-3, or fp16 if `out` is fp16.
    """
    if is_fp8(q):
        q = q.to(torch.float16 if getattr(out, "dtype", None) == torch.float16 else torch.bfloat16)
    return q, *(x.to(q.dtype) if is_fp8(x) and isinstance(q, Tensor) else x for x in others)
