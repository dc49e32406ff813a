"""`flash_attn_with_kvcache`: appends new tokens to a KV cache, and attends over it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tuner_kernels.attention import arguments, mixed_batch, options, outputs, shapes
from tuner_kernels.attention.cache import append, rotate
from tuner_kernels.attention.inputs import KVCache, Positions, Rotary, ScoreOptions
from tuner_kernels.attention.launch import MAX_SPLITS, new_partials
from tuner_kernels.attention.templates import attn_decode
from tuner_kernels.common.operands import cdiv
from tuner_kernels.runtime import autocast, dispatch, plans

_GROWING_CACHE = {"k_cache": 1, "v_cache": 1}


@plans.planned(_GROWING_CACHE | {"cache_seqlens": None, "max_seqlen_k": None, "page_table": 1, "block_table": 1})
def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    qv: None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    max_seqlen_q: int | Tensor | None = None,
    rotary_seqlens: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] | None = (-1, -1),
    attention_chunk: int | None = 0,
    softcap: float | None = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: Tensor | None = None,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
    return_softmax_lse: bool = False,
    *,
    block_table: Tensor | None = None,
    max_seqlen_k: int | Tensor | None = None,
    sinks: Tensor | None = None,
    s_aux: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    out: Tensor | None = None,
    config: dispatch.ConfigOverride = None,
    **others: Any,
) -> Any:
    """Append k and v to the caches in place, then attend with q [b, sq, h, d], as FlashAttention-3 does.

    `cache_seqlens` counts the tokens before the append. Returns [b, sq, h, dv]; with `return_softmax_lse` also the
    log-sum-exp [b, h, sq] and each split's output and log-sum-exp, which are empty unless `num_splits` is above 1.
    With `cu_seqlens_q`, q and the output are packed as [tokens, h, _], and the log-sum-exp is [h, tokens].
    """
    options.check_others(others, qv)
    pages = options.resolve_alias(page_table=page_table, block_table=block_table)
    sinks = options.resolve_alias(sinks=sinks, s_aux=s_aux)
    descales = options.descales_of((q, k_cache, v_cache), (q_descale, k_descale, v_descale))
    (q,) = arguments.widen_fp8(q, out)
    if dtype := autocast.dtype_for(q):
        # Rotary embedding under autocast leaves fp32 keys beside 16-bit values. Such caches can only be read.
        if k is None and getattr(k_cache, "dtype", None) != getattr(v_cache, "dtype", None):
            k_cache, v_cache = autocast.cast(dtype, k_cache, v_cache)
        q, k, v = autocast.cast_like_cache(dtype, k_cache, q, k, v)
    arguments.check_qkv(q, k_cache, v_cache, q_rank=4 if cu_seqlens_q is None else 3, kv_rank=4)
    b = q.shape[0] if cu_seqlens_q is None else arguments.check_offsets(q, cu_seqlens_q)
    # SGLang passes these offsets with no new keys.
    cache, cu_new = KVCache(k_cache, v_cache, pages), None if k is None else cu_seqlens_k_new
    table = cache_seqlens if isinstance(cache_seqlens, Tensor) else None
    per_sequence = {
        "cache_batch_idx": cache_batch_idx,
        "cache_leftpad": cache_leftpad,
        "rotary_seqlens": rotary_seqlens,
    }
    arguments.check_indices(q, (b,), cache_seqlens=table, **per_sequence)
    arguments.check_indices(q, (b + 1,), cu_seqlens_k_new=cu_new)
    arguments.check_indices(q, (None, None), page_table=pages)
    if cache_batch_idx is None and (k_cache if pages is None else pages).shape[0] < b:
        raise ValueError(f"the cache has fewer rows than q's batch size of {b}: give it more, or pass cache_batch_idx")
    num_splits = options.whole_number("num_splits", num_splits)
    if not 0 <= num_splits <= MAX_SPLITS:
        raise ValueError(f"num_splits is {num_splits}: use up to {MAX_SPLITS}, or 0 to leave it to the config")
    arguments.check_new_tokens(q, k, v, k_cache, v_cache, b if cu_new is None else None)
    # Of packed new tokens, only the average for a sequence is known on the host.
    added = 0 if k is None else k.shape[1] if cu_new is None else cdiv(k.shape[0], max(b, 1))
    offset = 0 if isinstance(cache_seqlens, Tensor) else cache.capacity if cache_seqlens is None else cache_seqlens
    options.whole_number("cache_seqlens", offset)
    if not 0 <= offset <= cache.capacity - added:
        raise ValueError(f"{offset} cached and {added} new tokens do not fit {cache.capacity} slots: fix cache_seqlens")
    if rotary_cos is not None and (k is None or arguments.is_fp8(k)):
        raise ValueError("rotary_cos is given without new k and v that are not fp8, which rotary embedding needs")
    scores = options.score_options(q.shape[-1], softmax_scale, causal, window_size, softcap, attention_chunk)
    scores = options.with_tensors(scores, q, b, k_cache.shape[2], sinks, alibi_slopes, descales)
    masked = scores.left >= 0 or scores.right >= 0 or scores.chunk > 0
    # Positions on the device cannot be checked without a sync, so the rotary tables must then cover the whole cache.
    on_host = all(x is None for x in (table, rotary_seqlens, cu_seqlens_q, cu_new))
    positions = offset + max(added, q.shape[1] if masked else 1) if on_host else cache.capacity
    arguments.check_rotary(q, rotary_cos, rotary_sin, positions)
    written, max_k = outputs.writable_out(out, q, v_cache.shape[-1], dtype), options.length_hint(max_seqlen_k)

    knobs = dispatch.config_as_dict(config)
    if cu_seqlens_q is None:
        knobs |= ({"SPLITS": num_splits} if num_splits else {}) | ({} if pack_gqa is None else {"PACK": int(pack_gqa)})
    override, max_q = dispatch.serialize_config(knobs), options.length_hint(max_seqlen_q)
    if k is not None:
        rotary = rotary_cos, rotary_sin, rotary_interleaved, rotary_seqlens
        place = table, offset, cache_batch_idx, pages, cu_new
        check = () if override is None else (override, q, b, max_q, max_k, scores.left, scores.softcap)
        torch.ops.tuner.cache_append(k_cache, v_cache, k, v, *place, *descales[1:], *rotary, *check)
        if rotary_cos is not None:
            q = torch.ops.tuner.rotate(q, table, offset, int(masked), cu_seqlens_q, *rotary)
        if cu_new is None:
            offset = offset + added
        else:
            table = cu_new.diff() if table is None else table + cu_new.diff()
    inputs = q, k_cache, v_cache, table, offset, cache_batch_idx, cache_leftpad, pages
    with_lse, partials = bool(return_softmax_lse), None
    if cu_seqlens_q is None:
        op = torch.ops.tuner.attn_decode if written is None else torch.ops.tuner.attn_decode_out
        kept_splits = num_splits if with_lse and num_splits > 1 else 0
        result, lse, *partials = op(*inputs, max_k, *scores, written, with_lse, kept_splits, override)
    else:
        queries = cu_seqlens_q, None, max_q, max_k, num_splits
        result, lse = mixed_batch.op_for(written)(*inputs, *queries, *scores, written, with_lse, override)
    result = outputs.final_out(result, out, written, dtype)
    if not with_lse:
        return result
    if partials is None:
        return result, lse, lse.new_empty((0, *lse.shape, v_cache.shape[-1])), lse.new_empty((0, *lse.shape))
    return result, lse, partials[0].transpose(2, 3), partials[1]


def _append(
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor,
    v: Tensor,
    lengths: Tensor | None,
    offset: int,
    rows: Tensor | None,
    pages: Tensor | None,
    cu_new: Tensor | None,
    k_descale: Tensor | None,
    v_descale: Tensor | None,
    cos: Tensor | None,
    sin: Tensor | None,
    interleaved: bool,
    positions: Tensor | None,
    config: str | None = None,
    q: Tensor | None = None,
    b: int = 0,
    max_q: int = 0,
    max_k: int = 0,
    left: int = -1,
    softcap: float = 0.0,
) -> None:
    """Implement torch.ops.tuner.cache_append.

    The arguments from `config` on are those of the attention that follows. A bad config raises before the append.
    """
    cache = KVCache(k_cache, v_cache, arguments.page_table(pages), arguments.int32(rows))
    if config is not None and q is not None and q.numel() and cache.capacity and b:
        sq = q.shape[1] if q.dim() == 4 else mixed_batch.longest_queries(len(q), b, max_q)
        shape = shapes.decode_shape(q, cache, b, sq, ScoreOptions(1.0, left, softcap=softcap), max_k)
        dispatch.check_override(attn_decode, shape, config, k.device)
    if k.numel() and (cu_new is None or len(cu_new) > 1):
        with dispatch.device_guard(k):
            start, rotary_start = _positions(lengths, offset), _positions(lengths, offset, positions)
            rotary, descales = arguments.rotary(cos, sin, interleaved), (k_descale, v_descale)
            append(cache, k, v, start, None, rotary, rotary_start, arguments.int32(cu_new), descales)


def _rotate(
    q: Tensor,
    lengths: Tensor | None,
    offset: int,
    step: int,
    cu_q: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool,
    positions: Tensor | None,
) -> Tensor:
    """Implement torch.ops.tuner.rotate."""
    if q.numel() == 0 or (cu_q is not None and len(cu_q) == 1):
        return q.new_empty(q.shape)
    with dispatch.device_guard(q):
        rotary = Rotary(cos.contiguous(), sin.contiguous(), interleaved)
        return rotate(q, rotary, _positions(lengths, offset, positions), step, arguments.int32(cu_q))


def _positions(lengths: Tensor | None, offset: int, override: Tensor | None = None) -> Positions:
    """Return each sequence's position: lengths + offset, or `override` if it is given."""
    return Positions(arguments.int32(lengths), offset) if override is None else Positions(arguments.int32(override))


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    lengths: Tensor | None,
    offset: int,
    rows: Tensor | None,
    leftpad: Tensor | None,
    pages: Tensor | None,
    max_k: int,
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
    kept_splits: int,
    config: str | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Implement torch.ops.tuner.attn_decode. `kept_splits` is how many splits' results to return, or 0 for none."""
    (b, sq, h, _), dv = q.shape, v.shape[-1]
    scores = ScoreOptions(scale, left, right, softcap, chunk, sinks, slopes, q_descale, k_descale, v_descale)
    cache = KVCache(k, v, arguments.page_table(pages), arguments.int32(rows))
    lse, partials = outputs.new_lse(q, with_lse, b, h, sq), new_partials(q, kept_splits, b, sq, h, dv)
    if q.numel() == 0 or cache.capacity == 0:
        return *outputs.without_keys(q, dv, out, lse, scores), partials.out.zero_(), partials.lse.fill_(-torch.inf)
    inputs = q, cache, _positions(lengths, offset), arguments.int32(leftpad), scores
    targets = lse if with_lse else None, out, partials if kept_splits else None
    result = dispatch.run(attn_decode, shapes.decode_shape(q, cache, b, sq, scores, max_k), config, *inputs, *targets)
    return outputs.op_output(result, out), lse, partials.out, partials.lse


def _fake(q: Tensor, k: Tensor, v: Tensor, *others: Any) -> tuple[Tensor, ...]:
    (b, sq, h, _), dv = q.shape, v.shape[-1]
    *_, out, with_lse, kept_splits, _config = others
    result, lse = outputs.op_output(q.new_empty(b, sq, h, dv), out), outputs.new_lse(q, with_lse, b, h, sq)
    return result, lse, *new_partials(q, kept_splits, b, sq, h, dv)


_GROWING = {"offset": None, "pages": 1, "max_k": None}
dispatch.register_op(
    "cache_append", _append, lambda *_: None, mutates=("k_cache", "v_cache"), growing=_GROWING_CACHE | _GROWING
)
dispatch.register_op("rotate", _rotate, lambda q, *_: q.new_empty(q.shape), growing={"offset": None})
outputs.register_with_out("attn_decode", _attend, _fake, growing={"k": 1, "v": 1} | _GROWING)
