"""Checks the attention ops' arguments, and converts them to what the launchers take."""

from collections.abc import Sequence
from typing import Any, overload

import torch
from torch import Tensor

from tuner_kernels.attention.inputs import Rotary, ScoreOptions
from tuner_kernels.attention.shapes import check_heads
from tuner_kernels.runtime.dispatch import check_tensors

# FlashAttention's options that the ops do not support, each with its default, which is accepted.
_UNSUPPORTED = {
    "alibi_slopes": None,
    "cu_seqlens_k_new": None,
    "cu_seqlens_q": None,
    "dropout_p": 0.0,
    "k_descale": None,
    "max_seqlen_q": None,
    "q_descale": None,
    "qv": None,
    "scheduler_metadata": None,
    "sm_margin": 0,
    "v_descale": None,
}
# These are accepted and ignored. Results are always deterministic, and the config decides the schedule.
_IGNORED = ("deterministic", "num_splits", "pack_gqa")


def check_other_options(options: dict[str, Any]) -> None:
    """Raise for a keyword argument that is unknown, or that asks for a FlashAttention feature that the ops lack."""
    for name, value in options.items():
        if name in _IGNORED:
            continue
        if name not in _UNSUPPORTED:
            raise TypeError(f"unexpected keyword argument {name!r}")
        if isinstance(value, Tensor) or value != _UNSUPPORTED[name]:
            raise NotImplementedError(f"{name} is not supported: leave it at {_UNSUPPORTED[name]}")


def check_qkv(q: Tensor, k: Tensor, v: Tensor, q_rank: int, kv_rank: int) -> None:
    """Raise unless q, k and v have these ranks, and matching dtypes, devices, heads and head sizes."""
    check_not_none(q=q, k=k, v=v)
    check_tensors(q=q, k=k, v=v)
    for name, x, rank in (("q", q, q_rank), ("k", k, kv_rank), ("v", v, kv_rank)):
        if x.dim() != rank:
            raise ValueError(f"{name} must have {rank} dimensions, the last two heads and head size, not {x.dim()}")
    if k.shape[:-1] != v.shape[:-1]:
        raise ValueError(f"k is {list(k.shape)} and v is {list(v.shape)}: only their head sizes may differ")
    if q.shape[-1] != k.shape[-1]:
        raise ValueError(f"q has head size {q.shape[-1]} and k has {k.shape[-1]}: they must match")
    check_heads({"h": q.shape[-2], "hkv": k.shape[-2], "d": q.shape[-1], "dv": v.shape[-1]})


def check_not_none(**tensors: Tensor | None) -> None:
    """Raise TypeError if any of these arguments is None."""
    for name, x in tensors.items():
        if x is None:
            raise TypeError(f"{name} is None: it must be a tensor")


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


def check_new_tokens(q: Tensor, k: Tensor | None, v: Tensor | None, k_cache: Tensor, v_cache: Tensor) -> None:
    """Raise unless the new keys and values are both None, or can be appended to these caches in place."""
    if k is None or v is None:
        if k is not v:
            raise ValueError("only one of the new keys and values is given: pass both or neither")
        return
    check_qkv(q, k, v, q_rank=4, kv_rank=4)
    check_batch(q.shape[0], k=k)
    for new, cache in ((k, k_cache), (v, v_cache)):
        if new.shape[2:] != cache.shape[2:]:
            raise ValueError(f"new tokens have heads {list(new.shape[2:])} and their cache {list(cache.shape[2:])}")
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


def either_page_table(page_table: Tensor | None, block_table: Tensor | None) -> Tensor | None:
    """Return the page table, under whichever of its two names it was passed."""
    if page_table is not None and block_table is not None:
        raise ValueError("page_table and block_table are two names for one thing: pass only one")
    return block_table if page_table is None else page_table


def score_options(
    d: int,
    softmax_scale: float | None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    chunk: int = 0,
) -> ScoreOptions:
    """Convert FlashAttention's scaling and masking options to a ScoreOptions."""
    if softcap < 0 or chunk < 0:
        raise ValueError(f"softcap is {softcap} and attention_chunk is {chunk}: each must be positive, or 0 for none")
    left, right = window_size
    return ScoreOptions(
        d**-0.5 if softmax_scale is None else softmax_scale, left, 0 if causal else right, softcap, chunk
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


def new_lse(q: Tensor, wanted: bool, *sizes: int) -> Tensor:
    """Allocate the log-sum-exp. If it is not wanted it is empty, since a torch op always returns the same tensors."""
    return q.new_empty(sizes if wanted else (0,), dtype=torch.float32)
