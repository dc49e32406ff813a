"""Attention of packed queries over a KV cache, as in a server's batch that mixes prefills with decodes.

The decode kernel packs grouped heads and splits the keys, so it takes the short sequences, and the prefill kernel
takes the others. Each gets its config from its own template's rows. The lengths are on the device, so both kernels
are launched over the whole batch, and each skips the other's sequences.
"""

from typing import Any

import torch
from torch import Tensor

from tuner_kernels.attention import arguments, launch, outputs, shapes
from tuner_kernels.attention.inputs import KVCache, PackedQueries, Packing, Positions, ScoreOptions
from tuner_kernels.attention.templates import attn_decode, attn_varlen
from tuner_kernels.common.operands import cdiv
from tuner_kernels.runtime import dispatch
from tuner_kernels.template import Shape


def op_for(out: Tensor | None) -> Any:
    """Return the torch op to call with this `out`."""
    return torch.ops.tuner.attn_mixed if out is None else torch.ops.tuner.attn_mixed_out


def longest_queries(tokens: int, seqs: int, hint: int) -> int:
    """Return the caller's `max_seqlen_q`, clamped to what is possible. Without one, assume a single long sequence."""
    return min(max(hint if hint > 0 else tokens - seqs + 1, cdiv(tokens, seqs)), tokens)


def _run(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    lengths: Tensor | None,
    offset: int,
    rows: Tensor | None,
    leftpad: Tensor | None,
    pages: Tensor | None,
    cu_q: Tensor,
    used_q: Tensor | None,
    max_q: int,
    max_k: int,
    max_splits: int,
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
    """Implement torch.ops.tuner.attn_mixed. `max_q` and `max_k` are hints, or 0, and no result depends on them."""
    scores = ScoreOptions(scale, left, right, softcap, chunk, sinks, slopes, q_descale, k_descale, v_descale)
    (tokens, h, _), seqs, dv = q.shape, len(cu_q) - 1, v.shape[-1]
    cache = KVCache(k, v, arguments.page_table(pages), arguments.int32(rows))
    lse = outputs.new_lse(q, with_lse, h, tokens)
    if q.numel() == 0 or k.numel() == 0 or cache.capacity == 0 or seqs == 0:
        return outputs.without_keys(q, dv, out, lse, scores, (cu_q, used_q))
    cu_q, used_q, lengths = arguments.int32(cu_q), arguments.int32(used_q), arguments.int32(lengths)
    result, wanted = q.new_empty((tokens, h, dv)) if out is None else out, lse if with_lse else None
    longest = longest_queries(tokens, seqs, max_q)

    def decode(shape: Shape, tile_tokens: int, skip_longer: bool) -> None:
        inputs = q, cache, Positions(lengths, offset), arguments.int32(leftpad), scores, wanted, result
        packed = PackedQueries(cu_q, used_q, tile_tokens, skip_longer, max_splits)
        dispatch.run(attn_decode, shape, config, *inputs, None, packed)

    # The prefill kernel reads only a paged cache, with a row for each sequence and no padding.
    can_prefill = pages is not None and rows is None and leftpad is None and config is None
    if longest <= shapes.MAX_DECODE_QUERIES or not can_prefill:
        decode(shapes.decode_shape(q, cache, seqs, longest, scores, max_k), longest, skip_longer=False)
    else:
        short, shortest_possible = shapes.decode_tile_tokens(q, cache), tokens - (seqs - 1) * longest
        # To choose configs, assume that each sequence has either one query or the most.
        decodes = seqs - max(cdiv(tokens - seqs, longest - 1), 1)
        if has_short := shortest_possible <= short:
            decode(shapes.decode_shape(q, cache, max(decodes, 1), 1, scores, max_k), short, skip_longer=True)
        # The prefill kernel's shape leaves out the decodes. A batch with no cached keys has none to leave out.
        left_out = decodes if has_short and not 0 < max_k <= longest else 0
        shape = shapes.varlen_shape(q, cache, seqs - left_out, longest, None, scores, tokens - left_out)
        keys = cu_q.new_full((seqs,), offset) if lengths is None else lengths + offset if offset else lengths
        inputs = q, cache, Packing(cu_q, used_q, None, keys), None, scores, wanted, result
        dispatch.run(attn_varlen, shape, None, *inputs, short if has_short else None)
    with dispatch.device_guard(q):
        launch.zero_unused_rows(result, wanted, cu_q, used_q)
    return outputs.op_output(result, out), lse


def _fake(q: Tensor, k: Tensor, v: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    (tokens, h, _), (*_, out, with_lse, _config) = q.shape, others
    return outputs.op_output(q.new_empty(tokens, h, v.shape[-1]), out), outputs.new_lse(q, with_lse, h, tokens)


outputs.register_with_out(
    "attn_mixed", _run, _fake, growing={"k": 1, "v": 1, "offset": None, "pages": 1, "max_k": None}
)
