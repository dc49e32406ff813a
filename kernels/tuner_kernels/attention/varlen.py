"""`flash_attn_varlen_func` and `segment_attention`: attention within packed sequences."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tuner_kernels.attention import arguments, shapes
from tuner_kernels.attention.inputs import KVCache, Packing, ScoreOptions, Tags
from tuner_kernels.attention.templates import attn_varlen
from tuner_kernels.common.operands import cdiv
from tuner_kernels.runtime import autocast, dispatch, plans

_MASK_IS_UPPER = {"tags-upper": True, "upper": True, 1: True, "tags-lower": False, "lower": False, 2: False}


@plans.planned(growing={"max_seqlen_k": None})
def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor | None,
    max_seqlen_q: int,
    max_seqlen_k: int,
    *,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    page_table: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    return_attn_probs: bool = False,
    config: dispatch.ConfigOverride = None,
    **others: Any,
) -> Any:
    """Compute attention within packed sequences, as FlashAttention-3 does.

    q is [tokens, h, d]. k and v are [tokens, hkv, d], or with a page table [pages, page size, hkv, d]. Returns
    [tokens, h, dv], and with `return_attn_probs` also the log-sum-exp [h, tokens]. `max_seqlen_q` and `max_seqlen_k`
    are used only to choose the config.
    """
    arguments.check_other_options(others)
    pages = arguments.either_page_table(page_table, block_table)
    if dtype := autocast.dtype_for(q):
        q, k, v = autocast.cast(dtype, q, k, v) if pages is None else autocast.cast_like_cache(dtype, k, q, k, v)
    arguments.check_qkv(q, k, v, q_rank=3, kv_rank=3 if pages is None else 4)
    if cu_seqlens_k is None and (pages is None or seqused_k is None):
        raise ValueError("cu_seqlens_k is None: that needs both a page table and seqused_k")
    seqs = _check_offsets(q, cu_seqlens_q, cu_seqlens_k)
    arguments.check_indices(q, (seqs,), seqused_q=seqused_q, seqused_k=seqused_k)
    arguments.check_indices(q, (seqs, None), page_table=pages)
    options = arguments.score_options(q.shape[-1], softmax_scale, causal, window_size, softcap, attention_chunk)
    out, lse = torch.ops.tuner.attn_varlen(
        q,
        k,
        v,
        cu_seqlens_q,
        seqused_q,
        cu_seqlens_k,
        seqused_k,
        pages,
        None,  # q_tags
        None,  # k_tags
        False,  # upper
        max(max_seqlen_q, max_seqlen_k),
        *options,
        return_attn_probs,
        dispatch.serialize_config(config),
    )
    (out,) = autocast.cast(dtype, out)
    return (out, lse) if return_attn_probs else out


@plans.planned()
def segment_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q_tags: Tensor,
    k_tags: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    *,
    mask: str | int,
    softmax_scale: float | None = None,
    return_lse: bool = False,
    config: dispatch.ConfigOverride = None,
) -> Any:
    """Compute attention within packed segments, where each token's tag limits which keys it sees.

    Query i sees key i, and the keys on one side of it whose tag is its own or 0. `mask` is "tags-upper" for later keys
    or "tags-lower" for earlier ones, aligned top-left. Returns [tokens, h, dv], and with `return_lse` also the
    log-sum-exp [tokens, h].
    """
    if mask not in _MASK_IS_UPPER:
        raise ValueError(f'mask is {mask!r}: use "tags-upper" (or 1) or "tags-lower" (or 2)')
    q, k, v = autocast.cast(autocast.dtype_for(q), q, k, v)
    arguments.check_qkv(q, k, v, q_rank=3, kv_rank=3)
    arguments.check_not_none(q_tags=q_tags, k_tags=k_tags, cu_seqlens_k=cu_seqlens_k)
    _check_offsets(q, cu_seqlens_q, cu_seqlens_k)
    arguments.check_indices(q, (q.shape[0],), q_tags=q_tags)
    arguments.check_indices(q, (k.shape[0],), k_tags=k_tags)
    out, lse = torch.ops.tuner.attn_varlen(
        q,
        k,
        v,
        cu_seqlens_q,
        None,  # used_q
        cu_seqlens_k,
        None,  # used_k
        None,  # pages
        q_tags,
        k_tags,
        _MASK_IS_UPPER[mask],
        max_seqlen_q,
        *arguments.score_options(q.shape[-1], softmax_scale),
        return_lse,
        dispatch.serialize_config(config),
    )
    return (out, lse) if return_lse else out


def _check_offsets(q: Tensor, cu_q: Tensor, cu_k: Tensor | None) -> int:
    """Check the cu_seqlens tensors, and return the number of sequences."""
    arguments.check_not_none(cu_seqlens_q=cu_q)
    arguments.check_indices(q, (None,), cu_seqlens_q=cu_q)
    arguments.check_indices(q, (cu_q.shape[0],), cu_seqlens_k=cu_k)
    if cu_q.shape[0] == 0:
        raise ValueError("cu_seqlens_q is empty: it needs one entry more than there are sequences")
    return cu_q.shape[0] - 1


def _run(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_q: Tensor,
    used_q: Tensor | None,
    cu_k: Tensor | None,
    used_k: Tensor | None,
    pages: Tensor | None,
    q_tags: Tensor | None,
    k_tags: Tensor | None,
    upper: bool,
    longest: int,
    scale: float,
    left: int,
    right: int,
    softcap: float,
    chunk: int,
    with_lse: bool,
    config: str | None,
) -> tuple[Tensor, Tensor]:
    """Implement torch.ops.tuner.attn_varlen for both ops: work out the call's shape, and launch."""
    options, lse = ScoreOptions(scale, left, right, softcap, chunk), _new_lse(q, q_tags, with_lse)
    if q.numel() == 0 or k.numel() == 0 or len(cu_q) == 1:
        return q.new_zeros(*q.shape[:-1], v.shape[-1]), lse.fill_(-torch.inf)
    packing = Packing(arguments.int32(cu_q), *map(arguments.int32, (used_q, cu_k, used_k)))
    cache, tags, mask = KVCache(k, v, arguments.int32(pages)), None, "causal" if right == 0 else "none"
    if q_tags is not None and k_tags is not None:
        tags, mask = Tags(q_tags.contiguous(), k_tags.contiguous(), upper), "tags-upper" if upper else "tags-lower"
    # Callers often pass a loose bound. Clamp it, so that the shape in the miss log is one that can be searched.
    longest = min(max(longest, cdiv(len(q), len(cu_q) - 1)), len(q))
    shape = {"tokens": len(q), "seqs": len(cu_q) - 1, "max": longest, "mask": mask, "page": cache.page_size}
    inputs = q, cache, packing, tags, options, lse if with_lse else None
    return dispatch.run(attn_varlen, shape | shapes.common_keys(q, v, options), config, *inputs), lse


def _fake(q: Tensor, k: Tensor, v: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    q_tags, with_lse = others[5], others[-2]
    return q.new_empty(*q.shape[:-1], v.shape[-1]), _new_lse(q, q_tags, with_lse)


def _new_lse(q: Tensor, tags: Tensor | None, wanted: bool) -> Tensor:
    tokens, h, _ = q.shape
    return arguments.new_lse(q, wanted, *((h, tokens) if tags is None else (tokens, h)))


dispatch.register_op("attn_varlen", _run, _fake, growing={"longest": None})
