"""`sparse_attention`: block-sparse causal attention over a KV cache."""

import torch
from torch import Tensor

from tuner_kernels.attention import arguments, shapes
from tuner_kernels.attention.inputs import KVCache, Layouts
from tuner_kernels.attention.templates import attn_sparse
from tuner_kernels.common.dtypes import NAMES
from tuner_kernels.runtime import autocast, dispatch, plans
from tuner_kernels.runtime.symbols import as_int


@plans.planned(growing={"total_sequence_length": None})
def sparse_attention(
    query: Tensor,
    key: Tensor | None,
    value: Tensor | None,
    key_cache: Tensor,
    value_cache: Tensor,
    block_row_indices: Tensor,
    block_col_indices: Tensor,
    key_total_lengths: Tensor,
    *,
    total_sequence_length: int,
    sparse_block_size: int,
    softmax_scale: float | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    rotary_interleaved: bool = False,
    config: dispatch.ConfigOverride = None,
) -> Tensor:
    """Append to the caches in place, then compute block-sparse causal attention, as ONNX Runtime's SparseAttention.

    query is [b, s, h * d], key and value [b, s, hkv * d], and the caches [b, hkv, capacity, d]. With key and value
    None, query holds all three. `key_total_lengths` counts each sequence's tokens after the append.
    """
    dispatch.check_not_none(
        query=query, key_cache=key_cache, value_cache=value_cache, key_total_lengths=key_total_lengths
    )
    dispatch.check_not_none(block_row_indices=block_row_indices, block_col_indices=block_col_indices)
    dtype = autocast.dtype_for(query)
    query, key, value = autocast.cast_like_cache(dtype, key_cache, query, key, value)
    dispatch.check_tensors(query=query, key=key, value=value, key_cache=key_cache, value_cache=value_cache)
    if key_cache.dim() != 4 or key_cache.shape != value_cache.shape or 0 in key_cache.shape[1::2]:
        raise ValueError("key_cache and value_cache must both be [b, hkv, capacity, d]")
    _, hkv, capacity, d = key_cache.shape
    q, k, v = (_split_heads(name, x, d) for name, x in (("query", query), ("key", key), ("value", value)))
    if q is not None and k is None and v is None:
        if q.shape[2] <= 2 * hkv:
            raise ValueError(f"query has {q.shape[2]} heads: with key and value None it needs h + 2 * {hkv}")
        q, k, v = q.split([q.shape[2] - 2 * hkv, hkv, hkv], 2)
    assert q is not None
    caches = key_cache.transpose(1, 2), value_cache.transpose(1, 2)
    arguments.check_qkv(q, *caches, q_rank=4, kv_rank=4)
    arguments.check_new_tokens(q, k, v, *caches, q.shape[0])
    arguments.check_batch(q.shape[0], key_cache=key_cache)
    if k is None or k.shape[1] != q.shape[1]:
        raise ValueError("query, key and value must have the same number of tokens")

    shapes.check_sparse_block(sparse_block_size)
    arguments.check_indices(q, (None, None), block_row_indices=block_row_indices)
    layouts, blocks = block_row_indices.shape[0], block_row_indices.shape[1] - 1
    arguments.check_indices(q, (layouts, None), block_col_indices=block_col_indices)
    arguments.check_indices(q, (q.shape[0],), key_total_lengths=key_total_lengths)
    if layouts == 0 or q.shape[2] % layouts:
        raise ValueError(f"there are {layouts} layouts: their number must divide the {q.shape[2]} heads")
    if isinstance(total_sequence_length, Tensor) and total_sequence_length.device.type != "cpu":
        raise TypeError("total_sequence_length must be an int: reading it from the device would synchronise")
    total, limit = as_int(total_sequence_length), min(capacity, blocks * sparse_block_size)
    if not q.shape[1] <= total <= limit:
        raise ValueError(
            f"total_sequence_length is {total}: the tokens, cache and layouts allow {q.shape[1]} to {limit}"
        )
    arguments.check_rotary(q, rotary_cos, rotary_sin, total)
    out = torch.ops.tuner.attn_sparse(
        q,
        k,
        v,
        key_cache,
        value_cache,
        block_row_indices,
        block_col_indices,
        key_total_lengths,
        total,
        sparse_block_size,
        softmax_scale or d**-0.5,
        rotary_cos,
        rotary_sin,
        rotary_interleaved,
        dispatch.serialize_config(config),
    )
    return autocast.cast(dtype, out.flatten(2))[0]


def _split_heads(name: str, x: Tensor | None, d: int) -> Tensor | None:
    """View x [b, s, heads * d] as [b, s, heads, d]."""
    if x is not None and (x.dim() != 3 or x.shape[2] % d):
        raise ValueError(f"{name} is {list(x.shape)}: it must be [b, s, heads * {d}], to match the caches")
    return None if x is None else x.unflatten(2, (x.shape[2] // d, d))


def _run(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    offsets: Tensor,
    columns: Tensor,
    lengths: Tensor,
    total: int,
    block: int,
    scale: float,
    cos: Tensor | None,
    sin: Tensor | None,
    interleaved: bool,
    config: str | None,
) -> Tensor:
    """Implement torch.ops.tuner.attn_sparse: work out the call's shape, and launch."""
    (b, sq, h, d), rotary = q.shape, arguments.rotary(cos, sin, interleaved)
    if q.numel() == 0:
        return q.new_empty(q.shape)
    shape = {"b": b, "h": h, "hkv": k.shape[2], "sq": sq, "sk": total, "d": d, "block": block, "dtype": NAMES[q.dtype]}
    shape |= {"density": shapes.density(offsets.shape[1] - 1, columns.shape[1]), "rotary": int(rotary is not None)}
    cache = KVCache(key_cache.transpose(1, 2), value_cache.transpose(1, 2))
    layouts = Layouts(arguments.int32(offsets), arguments.int32(columns), block)
    inputs = q, k, v, cache, layouts, arguments.int32(lengths), total == sq, rotary, scale
    return dispatch.run(attn_sparse, shape, config, *inputs)[0]


dispatch.register_op(
    "attn_sparse",
    _run,
    lambda q, *_: q.new_empty(q.shape),
    mutates=("key_cache", "value_cache"),
    growing={"total": None},
)
