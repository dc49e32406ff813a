"""`flash_attn_with_kvcache`: appends new tokens to a KV cache, and attends over it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tuner_kernels.attention import arguments, shapes
from tuner_kernels.attention.cache import append, rotate
from tuner_kernels.attention.inputs import KVCache, Positions, Rotary, ScoreOptions
from tuner_kernels.attention.launch import MAX_SPLITS, new_partials
from tuner_kernels.attention.templates import attn_decode
from tuner_kernels.runtime import autocast, dispatch, plans
from tuner_kernels.template import Shape

_GROWING_CACHE = {"k_cache": 1, "v_cache": 1}


@plans.planned(growing=_GROWING_CACHE | {"cache_seqlens": None})
def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    *,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_table: Tensor | None = None,
    block_table: Tensor | None = None,
    rotary_seqlens: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    return_softmax_lse: bool = False,
    config: dispatch.ConfigOverride = None,
    **others: Any,
) -> Any:
    """Append k and v to the caches in place, then attend with q [b, sq, h, d], as FlashAttention-3 does.

    `cache_seqlens` counts the tokens before the append. Returns [b, sq, h, dv]; with `return_softmax_lse` also the
    log-sum-exp [b, h, sq] and each split's output and log-sum-exp, which are empty unless `num_splits` is
    above 1.
    """
    arguments.check_other_options(others)
    pages = arguments.either_page_table(page_table, block_table)
    if dtype := autocast.dtype_for(q):
        # Rotary embedding under autocast leaves fp32 keys beside 16-bit values. Such caches can only be read.
        if k is None and getattr(k_cache, "dtype", None) != getattr(v_cache, "dtype", None):
            k_cache, v_cache = autocast.cast(dtype, k_cache, v_cache)
        q, k, v = autocast.cast_like_cache(dtype, k_cache, q, k, v)
    arguments.check_qkv(q, k_cache, v_cache, q_rank=4, kv_rank=4)
    b, cache = q.shape[0], KVCache(k_cache, v_cache, pages)
    table = cache_seqlens if isinstance(cache_seqlens, Tensor) else None
    per_sequence = {
        "cache_batch_idx": cache_batch_idx,
        "cache_leftpad": cache_leftpad,
        "rotary_seqlens": rotary_seqlens,
    }
    arguments.check_indices(q, (b,), cache_seqlens=table, **per_sequence)
    arguments.check_indices(q, (None, None), page_table=pages)
    if cache_batch_idx is None and (k_cache if pages is None else pages).shape[0] < b:
        raise ValueError(f"the cache has fewer rows than q's batch size of {b}: give it more, or pass cache_batch_idx")
    if not 0 <= num_splits <= MAX_SPLITS:
        raise ValueError(f"num_splits is {num_splits}: use up to {MAX_SPLITS}, or 0 to leave it to the config")
    arguments.check_new_tokens(q, k, v, k_cache, v_cache)
    added = 0 if k is None else k.shape[1]
    offset = 0 if isinstance(cache_seqlens, Tensor) else cache.capacity if cache_seqlens is None else cache_seqlens
    if not 0 <= offset <= cache.capacity - added:
        raise ValueError(f"{offset} cached and {added} new tokens do not fit {cache.capacity} slots: fix cache_seqlens")
    if rotary_cos is not None and k is None:
        raise ValueError("rotary_cos is given without new k and v, which rotary embedding needs")
    options = arguments.score_options(q.shape[-1], softmax_scale, causal, window_size, softcap, attention_chunk)
    masked = options.left >= 0 or options.right >= 0 or options.chunk > 0
    # Positions on the device cannot be checked without a sync, so the rotary tables must then cover the whole cache.
    on_host = table is None and rotary_seqlens is None
    positions = offset + max(added, q.shape[1] if masked else 1) if on_host else cache.capacity
    arguments.check_rotary(q, rotary_cos, rotary_sin, positions)

    knobs = dispatch.config_as_dict(config) | ({"SPLITS": num_splits} if num_splits else {})
    override = dispatch.serialize_config(knobs | ({} if pack_gqa is None else {"PACK": int(pack_gqa)}))
    if k is not None:
        rotary = rotary_cos, rotary_sin, rotary_interleaved, rotary_seqlens
        attention = () if override is None else (override, q, options.left, options.softcap)
        torch.ops.tuner.cache_append(k_cache, v_cache, k, v, table, offset, cache_batch_idx, pages, *rotary, *attention)
        if rotary_cos is not None:
            q = torch.ops.tuner.rotate(q, table, offset, int(masked), *rotary)
    out, lse, partial_out, partial_lse = torch.ops.tuner.attn_decode(
        q,
        k_cache,
        v_cache,
        table,
        offset + added,
        cache_batch_idx,
        cache_leftpad,
        pages,
        *options,
        return_softmax_lse,
        num_splits if return_softmax_lse and num_splits > 1 else 0,
        override,
    )
    (out,) = autocast.cast(dtype, out)
    return (out, lse, partial_out.transpose(2, 3), partial_lse) if return_softmax_lse else out


def _append(
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor,
    v: Tensor,
    lengths: Tensor | None,
    offset: int,
    rows: Tensor | None,
    pages: Tensor | None,
    cos: Tensor | None,
    sin: Tensor | None,
    interleaved: bool,
    positions: Tensor | None,
    config: str | None = None,
    q: Tensor | None = None,
    left: int = -1,
    softcap: float = 0.0,
) -> None:
    """Implement torch.ops.tuner.cache_append.

    The arguments from `config` on are those of the attention that follows. A bad config raises before the append.
    """
    cache, start = KVCache(k_cache, v_cache, arguments.int32(pages), arguments.int32(rows)), _positions(lengths, offset)
    if config is not None and q is not None and q.numel() and cache.capacity:
        shape = _shape_of(q, cache, ScoreOptions(1.0, left, softcap=softcap))
        dispatch.check_override(attn_decode, shape, config, k.device)
    if k.numel():
        with dispatch.device_guard(k):
            rotary, rotary_start = arguments.rotary(cos, sin, interleaved), _positions(lengths, offset, positions)
            append(cache, k, v, start, ends=None, rotary=rotary, rotary_start=rotary_start)


def _rotate(
    q: Tensor,
    lengths: Tensor | None,
    offset: int,
    step: int,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool,
    positions: Tensor | None,
) -> Tensor:
    """Implement torch.ops.tuner.rotate."""
    with dispatch.device_guard(q):
        rotary = Rotary(cos.contiguous(), sin.contiguous(), interleaved)
        return rotate(q, rotary, _positions(lengths, offset, positions), step)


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
    scale: float,
    left: int,
    right: int,
    softcap: float,
    chunk: int,
    with_lse: bool,
    kept_splits: int,
    config: str | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Implement torch.ops.tuner.attn_decode. `kept_splits` is how many splits' results to return, or 0 for none."""
    (b, sq, h, _), options = q.shape, ScoreOptions(scale, left, right, softcap, chunk)
    cache = KVCache(k, v, arguments.int32(pages), arguments.int32(rows))
    lse, partials = arguments.new_lse(q, with_lse, b, h, sq), new_partials(q, v.shape[-1], kept_splits)
    if q.numel() == 0 or cache.capacity == 0:
        out = q.new_zeros(b, sq, h, v.shape[-1])
        return out, lse.fill_(-torch.inf), partials.out.zero_(), partials.lse.fill_(-torch.inf)
    inputs = q, cache, _positions(lengths, offset), arguments.int32(leftpad), options
    outputs = lse if with_lse else None, partials if kept_splits else None
    out = dispatch.run(attn_decode, _shape_of(q, cache, options), config, *inputs, *outputs)
    return out, lse, partials.out, partials.lse


def _shape_of(q: Tensor, cache: KVCache, options: ScoreOptions) -> Shape:
    """Return the call's shape, as the tables key it."""
    sizes = {"b": q.shape[0], "sq": q.shape[1], "sk": cache.capacity, "page": cache.page_size}
    return sizes | shapes.common_keys(q, cache.v, options)


def _fake(q: Tensor, k: Tensor, v: Tensor, *others: Any) -> tuple[Tensor, ...]:
    (b, sq, h, _), dv = q.shape, v.shape[-1]
    *_, with_lse, kept_splits, _config = others
    return q.new_empty(b, sq, h, dv), arguments.new_lse(q, with_lse, b, h, sq), *new_partials(q, dv, kept_splits)


dispatch.register_op(
    "cache_append", _append, lambda *_: None, mutates=("k_cache", "v_cache"), growing=_GROWING_CACHE | {"offset": None}
)
dispatch.register_op("rotate", _rotate, lambda q, *_: q.new_empty(q.shape), growing={"offset": None})
dispatch.register_op("attn_decode", _attend, _fake, growing={"k": 1, "v": 1, "offset": None})
