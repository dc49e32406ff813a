"""`flash_attn_with_kvcache`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tuner_kernels.attention import arguments, splits
from tuner_kernels.attention import shapes as keys
from tuner_kernels.attention.cache import Cache, Rotary, Start, append, rotated
from tuner_kernels.attention.decode_template import attn_decode
from tuner_kernels.attention.scoring import Scoring
from tuner_kernels.runtime import dispatch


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
    config: dispatch.Forced = None,
    **others: Any,
) -> Any:
    """Appends k and v to the caches in place, then attends with q [b, sq, h, d], as in FlashAttention-3.

    `cache_seqlens` counts the tokens before the append. Returns [b, sq, h, dv]; with `return_softmax_lse` also the
    log-sum-exp [b, h, sq] and the two split accumulators, which are empty unless `num_splits` is above 1.
    """
    arguments.check_others(others)
    pages = arguments.one_table(page_table, block_table)
    arguments.check_qkv(q, k_cache, v_cache, 4, 4)
    b, cache = q.shape[0], Cache(k_cache, v_cache, pages)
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
    if not 0 <= num_splits <= splits.MOST_SPLITS:
        raise ValueError(f"num_splits is {num_splits}: use up to {splits.MOST_SPLITS}, or 0 to leave it to the config")
    arguments.check_new_tokens(q, k, v, k_cache, v_cache)
    added = 0 if k is None else k.shape[1]
    offset = 0 if isinstance(cache_seqlens, Tensor) else cache.capacity if cache_seqlens is None else cache_seqlens
    if not 0 <= offset <= cache.capacity - added:
        raise ValueError(
            f"{offset} cached and {added} new tokens do not fit {cache.capacity} slots: mend cache_seqlens"
        )
    if rotary_cos is not None and k is None:
        raise ValueError("rotary_cos is given without new k and v, which rotary embedding needs")
    scoring = arguments.scoring(q.shape[-1], softmax_scale, causal, window_size, softcap, attention_chunk)
    masked = scoring.left >= 0 or scoring.right >= 0 or scoring.chunk > 0
    # Positions that are on the device cannot be checked, so the table must cover the whole cache.
    on_host = table is None and rotary_seqlens is None
    positions = offset + max(added, q.shape[1] if masked else 1) if on_host else cache.capacity
    arguments.check_rotary(q, rotary_cos, rotary_sin, positions)

    if k is not None:
        rotary = rotary_cos, rotary_sin, rotary_interleaved, rotary_seqlens
        torch.ops.tuner.cache_append(k_cache, v_cache, k, v, table, offset, cache_batch_idx, pages, *rotary)
        if rotary_cos is not None:
            q = torch.ops.tuner.rotate(q, table, offset, int(masked), *rotary)
    knobs = dispatch.as_dict(config) | ({"SPLITS": num_splits} if num_splits else {})
    knobs |= {} if pack_gqa is None else {"PACK": int(pack_gqa)}
    out, lse, parts, part_lse = torch.ops.tuner.attn_decode(
        q, k_cache, v_cache, table, offset + added, cache_batch_idx, cache_leftpad, pages, *scoring,
        return_softmax_lse, num_splits if return_softmax_lse and num_splits > 1 else 0, dispatch.as_text(knobs),
    )  # fmt: skip
    return (out, lse, parts.transpose(2, 3), part_lse) if return_softmax_lse else out


def _append(
    k_cache: Tensor, v_cache: Tensor, k: Tensor, v: Tensor, lengths: Tensor | None, offset: int, rows: Tensor | None,
    pages: Tensor | None, cos: Tensor | None, sin: Tensor | None, interleaved: bool, positions: Tensor | None,
) -> None:  # fmt: skip
    cache, start = Cache(k_cache, v_cache, arguments.int32(pages), arguments.int32(rows)), _start(lengths, offset)
    if k.numel():
        with dispatch.on_device_of(k):
            append(
                cache, k, v, start, None, arguments.rotary(cos, sin, interleaved), _start(lengths, offset, positions)
            )


def _rotate(
    q: Tensor, lengths: Tensor | None, offset: int, step: int, cos: Tensor, sin: Tensor, interleaved: bool,
    positions: Tensor | None,
) -> Tensor:  # fmt: skip
    with dispatch.on_device_of(q):
        return rotated(
            q, Rotary(cos.contiguous(), sin.contiguous(), interleaved), _start(lengths, offset, positions), step
        )


def _start(lengths: Tensor | None, offset: int, instead: Tensor | None = None) -> Start:
    return Start(arguments.int32(lengths), offset) if instead is None else Start(arguments.int32(instead))


def _attend(
    q: Tensor, k: Tensor, v: Tensor, lengths: Tensor | None, offset: int, rows: Tensor | None, leftpad: Tensor | None,
    pages: Tensor | None, scale: float, left: int, right: int, softcap: float, chunk: int, with_lse: bool,
    kept_splits: int, config: str | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
    (b, sq, h, _), scoring = q.shape, Scoring(scale, left, right, softcap, chunk)
    cache = Cache(k, v, arguments.int32(pages), arguments.int32(rows))
    lse, parts = arguments.new_lse(q, with_lse, b, h, sq), splits.parts_for(q, v.shape[-1], kept_splits)
    if q.numel() == 0 or cache.capacity == 0:
        return q.new_zeros(b, sq, h, v.shape[-1]), lse.fill_(-torch.inf), parts.out.zero_(), parts.lse.fill_(-torch.inf)
    shape = {"b": b, "sq": sq, "sk": cache.capacity, "page": cache.page} | keys.key_of(q, v, scoring)
    inputs = q, cache, _start(lengths, offset), arguments.int32(leftpad), scoring
    out = dispatch.run(attn_decode, shape, config, *inputs, lse if with_lse else None, parts if kept_splits else None)
    return out, lse, parts.out, parts.lse


def _fake(q: Tensor, k: Tensor, v: Tensor, *others: Any) -> tuple[Tensor, ...]:
    (b, sq, h, _), dv = q.shape, v.shape[-1]
    return q.new_empty(b, sq, h, dv), arguments.new_lse(q, others[-3], b, h, sq), *splits.parts_for(q, dv, others[-2])


dispatch.define("cache_append", _append, lambda *_: None, mutates=("k_cache", "v_cache"))
dispatch.define("rotate", _rotate, lambda q, *_: q.new_empty(q.shape))
dispatch.define("attn_decode", _attend, _fake)
