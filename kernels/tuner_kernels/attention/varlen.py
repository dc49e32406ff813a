"""`flash_attn_varlen_func` and `segment_attention`: packed sequences."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tuner_kernels.attention import arguments
from tuner_kernels.attention import shapes as keys
from tuner_kernels.attention.cache import Cache
from tuner_kernels.attention.launch import Packing, Tags
from tuner_kernels.attention.scoring import Scoring
from tuner_kernels.attention.varlen_template import attn_varlen
from tuner_kernels.common.operands import cdiv
from tuner_kernels.runtime import dispatch

_TRIANGLES = {"tags-upper": True, "upper": True, 1: True, "tags-lower": False, "lower": False, 2: False}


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
    config: dispatch.Forced = None,
    **others: Any,
) -> Any:
    """Attention within packed sequences, as in FlashAttention-3: q [tokens, h, d], k and v [tokens, hkv, d].

    With a page table, k and v are [pages, page size, hkv, d]. Returns [tokens, h, dv], and with `return_attn_probs`
    also the log-sum-exp [h, tokens]. The longest lengths only choose the config.
    """
    arguments.check_others(others)
    pages = arguments.one_table(page_table, block_table)
    arguments.check_qkv(q, k, v, 3, 3 if pages is None else 4)
    if cu_seqlens_k is None and (pages is None or seqused_k is None):
        raise ValueError("cu_seqlens_k is None: that needs both a page table and seqused_k")
    seqs = _check_offsets(q, cu_seqlens_q, cu_seqlens_k)
    arguments.check_indices(q, (seqs,), seqused_q=seqused_q, seqused_k=seqused_k)
    arguments.check_indices(q, (seqs, None), page_table=pages)
    scoring = arguments.scoring(q.shape[-1], softmax_scale, causal, window_size, softcap, attention_chunk)
    out, lse = torch.ops.tuner.attn_varlen(
        q, k, v, cu_seqlens_q, seqused_q, cu_seqlens_k, seqused_k, pages, None, None, False,
        max(max_seqlen_q, max_seqlen_k), *scoring, return_attn_probs, dispatch.as_text(config),
    )  # fmt: skip
    return (out, lse) if return_attn_probs else out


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
    config: dispatch.Forced = None,
) -> Any:
    """Attention within packed segments. Query i sees key i, and the keys on one side whose tag is its own or 0.

    `mask` is "tags-upper" for later keys or "tags-lower" for earlier ones, aligned top-left. Returns [tokens, h, dv],
    and with `return_lse` also the log-sum-exp [tokens, h].
    """
    if mask not in _TRIANGLES:
        raise ValueError(f'mask is {mask!r}: use "tags-upper" (or 1) or "tags-lower" (or 2)')
    arguments.check_qkv(q, k, v, 3, 3)
    arguments.require(q_tags=q_tags, k_tags=k_tags, cu_seqlens_k=cu_seqlens_k)
    _check_offsets(q, cu_seqlens_q, cu_seqlens_k)
    arguments.check_indices(q, (q.shape[0],), q_tags=q_tags)
    arguments.check_indices(q, (k.shape[0],), k_tags=k_tags)
    out, lse = torch.ops.tuner.attn_varlen(
        q, k, v, cu_seqlens_q, None, cu_seqlens_k, None, None, q_tags, k_tags, _TRIANGLES[mask], max_seqlen_q,
        *arguments.scoring(q.shape[-1], softmax_scale), return_lse, dispatch.as_text(config),
    )  # fmt: skip
    return (out, lse) if return_lse else out


def _check_offsets(q: Tensor, cu_q: Tensor, cu_k: Tensor | None) -> int:
    arguments.require(cu_seqlens_q=cu_q)
    arguments.check_indices(q, (None,), cu_seqlens_q=cu_q)
    arguments.check_indices(q, (cu_q.shape[0],), cu_seqlens_k=cu_k)
    if cu_q.shape[0] == 0:
        raise ValueError("cu_seqlens_q is empty: it needs one entry more than there are sequences")
    return cu_q.shape[0] - 1


def _run(
    q: Tensor, k: Tensor, v: Tensor, cu_q: Tensor, used_q: Tensor | None, cu_k: Tensor | None, used_k: Tensor | None,
    pages: Tensor | None, q_tags: Tensor | None, k_tags: Tensor | None, upper: bool, longest: int,
    scale: float, left: int, right: int, softcap: float, chunk: int, with_lse: bool, config: str | None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    scoring, lse = Scoring(scale, left, right, softcap, chunk), _lse(q, q_tags, with_lse)
    if q.numel() == 0 or k.numel() == 0 or len(cu_q) == 1:
        return q.new_zeros(*q.shape[:-1], v.shape[-1]), lse.fill_(-torch.inf)
    packing = Packing(arguments.int32(cu_q), *map(arguments.int32, (used_q, cu_k, used_k)))
    cache, tags, mask = Cache(k, v, arguments.int32(pages)), None, "causal" if right == 0 else "none"
    if q_tags is not None and k_tags is not None:
        tags, mask = Tags(q_tags.contiguous(), k_tags.contiguous(), upper), "tags-upper" if upper else "tags-lower"
    # Callers pass loose bounds, and a key must be a shape that can be searched.
    longest = min(max(longest, cdiv(len(q), len(cu_q) - 1)), len(q))
    shape = {"tokens": len(q), "seqs": len(cu_q) - 1, "max": longest, "mask": mask, "page": cache.page}
    inputs = q, cache, packing, tags, scoring, lse if with_lse else None
    return dispatch.run(attn_varlen, shape | keys.key_of(q, v, scoring), config, *inputs), lse


def _fake(q: Tensor, k: Tensor, v: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    return q.new_empty(*q.shape[:-1], v.shape[-1]), _lse(q, others[5], others[-2])


def _lse(q: Tensor, tags: Tensor | None, wanted: bool) -> Tensor:
    tokens, h, _ = q.shape
    return arguments.new_lse(q, wanted, *((h, tokens) if tags is None else (tokens, h)))


dispatch.define("attn_varlen", _run, _fake)
