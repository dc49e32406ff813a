"""`flash_attn_varlen_func` and `segment_attention`: attention within packed sequences."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tuner_kernels.attention import arguments, launch, mixed_batch, options, outputs, shapes
from tuner_kernels.attention.dense import flash_attn_func
from tuner_kernels.attention.inputs import KVCache, Packing, ScoreOptions, Tags
from tuner_kernels.attention.templates import attn_varlen
from tuner_kernels.attention_backward import autograd
from tuner_kernels.runtime import autocast, dispatch, plans

_MASK_IS_UPPER = {"tags-upper": True, "upper": True, 1: True, "tags-lower": False, "lower": False, 2: False}


@plans.planned(growing={"max_seqlen_k": None, "page_table": 1, "block_table": 1})
def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor | None = None,
    max_seqlen_q: int | Tensor | None = None,
    max_seqlen_k: int | Tensor | None = None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Sequence[int] | None = (-1, -1),
    attention_chunk: int | None = 0,
    softcap: float | None = 0.0,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
    *,
    return_softmax_lse: bool = False,
    page_table: Tensor | None = None,
    block_table: Tensor | None = None,
    sinks: Tensor | None = None,
    s_aux: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    out: Tensor | None = None,
    config: dispatch.ConfigOverride = None,
    **others: Any,
) -> Any:
    """Compute attention within packed sequences, as FlashAttention-3 does.

    q is [tokens, h, d]. k and v are [tokens, hkv, d], or with a page table [pages, page size, hkv, d]. Returns
    [tokens, h, dv], and with `return_attn_probs` also the log-sum-exp [h, tokens]. `max_seqlen_q` and `max_seqlen_k`
    are used only to choose the kernels and their configs. Without a page table, it has a backward pass.
    """
    options.check_others(others, qv)
    pages = options.resolve_alias(page_table=page_table, block_table=block_table)
    sinks = options.resolve_alias(sinks=sinks, s_aux=s_aux)
    with_lse = bool(return_attn_probs or return_softmax_lse)
    descales = options.descales_of((q, k, v), (q_descale, k_descale, v_descale))
    if all(x is None for x in (cu_seqlens_q, cu_seqlens_k, seqused_q, seqused_k, pages)) and getattr(q, "ndim", 0) == 4:
        # SGLang's diffusion models pass a dense batch this way.
        return flash_attn_func(
            q,
            k,
            v,
            softmax_scale,
            causal,
            qv,
            q_descale,
            k_descale,
            v_descale,
            window_size,
            attention_chunk,
            softcap,
            deterministic=deterministic,
            return_attn_probs=with_lse,
            sinks=sinks,
            alibi_slopes=alibi_slopes,
            out=out,
            config=config,
        )
    needs_grad = autograd.is_needed(q, k, v, sinks, alibi_slopes, out=out, page_table=pages)
    q, k, v = arguments.widen_fp8(q, out, k, v) if pages is None else (*arguments.widen_fp8(q, out), k, v)
    if dtype := autocast.dtype_for(q):
        q, k, v = autocast.cast(dtype, q, k, v) if pages is None else autocast.cast_like_cache(dtype, k, q, k, v)
    inputs = q, k, v, sinks
    q, k, v, sinks = autograd.detached(needs_grad, *inputs)
    arguments.check_qkv(q, k, v, q_rank=3, kv_rank=3 if pages is None else 4)
    if cu_seqlens_k is None and (pages is None or seqused_k is None):
        raise ValueError("cu_seqlens_k is None: that needs both a page table and seqused_k")
    seqs = arguments.check_offsets(q, cu_seqlens_q)
    arguments.check_indices(q, (seqs + 1,), cu_seqlens_k=cu_seqlens_k)
    arguments.check_indices(q, (seqs,), seqused_q=seqused_q, seqused_k=seqused_k)
    arguments.check_indices(q, (seqs, None), page_table=pages)
    scores = options.score_options(q.shape[-1], softmax_scale, causal, window_size, softcap, attention_chunk)
    scores = options.with_tensors(scores, q, seqs, k.shape[-2], sinks, alibi_slopes, descales)
    written, override = outputs.writable_out(out, q, v.shape[-1], dtype), dispatch.serialize_config(config)
    max_q, max_k = options.length_hint(max_seqlen_q), options.length_hint(max_seqlen_k)
    if needs_grad:
        sequences = autograd.Sequences(cu_seqlens_q, seqused_q, cu_seqlens_k, seqused_k, longest=max(max_q, max_k))
        return autograd.attention(*inputs, sequences, scores, deterministic, with_lse, override)
    if pages is not None and override is None:
        lengths = seqused_k if cu_seqlens_k is None or seqused_k is not None else cu_seqlens_k.diff()
        cache, queries = (k, v, lengths, 0, None, None, pages), (cu_seqlens_q, seqused_q, max_q, max_k, num_splits or 0)
        result, lse = mixed_batch.op_for(written)(q, *cache, *queries, *scores, written, with_lse, None)
    else:
        op = torch.ops.tuner.attn_varlen if written is None else torch.ops.tuner.attn_varlen_out
        packing, no_tags = (cu_seqlens_q, seqused_q, cu_seqlens_k, seqused_k), (None, None, False)
        result, lse = op(q, k, v, *packing, pages, *no_tags, max(max_q, max_k), *scores, written, with_lse, override)
    result = outputs.final_out(result, out, written, dtype)
    return (result, lse) if with_lse else result


@plans.planned()
def segment_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q_tags: Tensor,
    k_tags: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int | Tensor,
    *,
    mask: str | int,
    softmax_scale: float | None = None,
    return_lse: bool = False,
    deterministic: bool = False,
    config: dispatch.ConfigOverride = None,
) -> Any:
    """Compute attention within packed segments, where each token's tag limits which keys it sees.

    Query i sees key i, and the keys on one side of it whose tag is its own or 0. `mask` is "tags-upper" for later keys
    or "tags-lower" for earlier ones, aligned top-left. Returns [tokens, h, dv], and with `return_lse` also the
    log-sum-exp [tokens, h]. q, k and v have gradients, which with `deterministic` are the same bits on every run.
    """
    if mask not in _MASK_IS_UPPER:
        raise ValueError(f'mask is {mask!r}: use "tags-upper" (or 1) or "tags-lower" (or 2)')
    needs_grad = autograd.is_needed(q, k, v)
    q, k, v = arguments.widen_fp8(q, None, k, v)
    q, k, v = autocast.cast(autocast.dtype_for(q), q, k, v)
    inputs = q, k, v
    q, k, v = autograd.detached(needs_grad, *inputs)
    arguments.check_qkv(q, k, v, q_rank=3, kv_rank=3)
    dispatch.check_not_none(q_tags=q_tags, k_tags=k_tags, cu_seqlens_k=cu_seqlens_k)
    arguments.check_indices(q, (arguments.check_offsets(q, cu_seqlens_q) + 1,), cu_seqlens_k=cu_seqlens_k)
    arguments.check_indices(q, (q.shape[0],), q_tags=q_tags)
    arguments.check_indices(q, (k.shape[0],), k_tags=k_tags)
    upper, longest = _MASK_IS_UPPER[mask], options.length_hint(max_seqlen_q)
    scores, override = options.score_options(q.shape[-1], softmax_scale), dispatch.serialize_config(config)
    if needs_grad:
        sequences = autograd.Sequences(cu_seqlens_q, None, cu_seqlens_k, None, q_tags, k_tags, upper, longest)
        return autograd.attention(*inputs, None, sequences, scores, deterministic, return_lse, override)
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
        upper,
        longest,
        *scores,
        None,  # out
        return_lse,
        override,
    )
    return (out, lse) if return_lse else out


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
    sinks: Tensor | None,
    slopes: Tensor | None,
    q_descale: Tensor | None,
    k_descale: Tensor | None,
    v_descale: Tensor | None,
    out: Tensor | None,
    with_lse: bool,
    config: str | None,
) -> tuple[Tensor, Tensor]:
    """Implement torch.ops.tuner.attn_varlen for both ops: work out the call's shape, and launch."""
    scores = ScoreOptions(scale, left, right, softcap, chunk, sinks, slopes, q_descale, k_descale, v_descale)
    lse = _new_lse(q, q_tags, with_lse)
    if q.numel() == 0 or k.numel() == 0 or len(cu_q) == 1:
        return outputs.without_keys(q, v.shape[-1], out, lse, scores, (cu_q, used_q))
    packing = Packing(arguments.int32(cu_q), *map(arguments.int32, (used_q, cu_k, used_k)))
    cache, tags = KVCache(k, v, arguments.page_table(pages)), None
    if q_tags is not None and k_tags is not None:
        tags = Tags(q_tags.contiguous(), k_tags.contiguous(), upper)
    shape, wanted = shapes.varlen_shape(q, cache, len(cu_q) - 1, longest, tags, scores), lse if with_lse else None
    result = dispatch.run(attn_varlen, shape, config, q, cache, packing, tags, scores, wanted, out)
    with dispatch.device_guard(q):
        launch.zero_unused_rows(result, wanted, packing.cu_q, packing.used_q, token_axis=1 if tags is None else 0)
    return outputs.op_output(result, out), lse


def _fake(q: Tensor, k: Tensor, v: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    q_tags, (*_, out, with_lse, _config) = others[5], others
    return outputs.op_output(q.new_empty(*q.shape[:-1], v.shape[-1]), out), _new_lse(q, q_tags, with_lse)


def _new_lse(q: Tensor, tags: Tensor | None, wanted: bool) -> Tensor:
    tokens, h, _ = q.shape
    return outputs.new_lse(q, wanted, *((h, tokens) if tags is None else (tokens, h)))


outputs.register_with_out("attn_varlen", _run, _fake, growing={"longest": None, "pages": 1})
