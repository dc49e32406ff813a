"""The references that check attention's accuracy: plain torch, in the dtype of the inputs.

Each takes the same inputs as its launcher. Given `rows`, sorted indices of queries, it computes only those rows.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from tuner_kernels.attention.inputs import KVCache, Layouts, Packing, Positions, Rotary, ScoreOptions, Tags

# Maps a column of query positions and a row of key indices to which pairs are visible: [sq, sk] or [h, sq, sk].
Mask = Callable[[Tensor, Tensor], Tensor]

_MAX_SCORES_AT_ONCE = 2**27


def dense(q: Tensor, k: Tensor, v: Tensor, options: ScoreOptions, rows: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Return the output [b, sq, h, dv] and the log-sum-exp [b, h, sq]."""
    rows = _indices(q[0]) if rows is None else rows
    positions = rows + k.shape[1] - q.shape[1]
    mask = window_mask(options)
    return _stack([_attend(q[b, rows], k[b], v[b], positions, mask, options, b) for b in range(len(q))])


def varlen(
    q: Tensor, cache: KVCache, packing: Packing, tags: Tags | None, options: ScoreOptions, rows: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Return the output [tokens, h, dv] and the log-sum-exp [h, tokens]. Rows that no sequence uses are zero."""
    rows = _indices(q) if rows is None else rows
    out = q.new_zeros(len(rows), q.shape[1], cache.v.shape[-1])
    lse = q.new_full((q.shape[1], len(rows)), -torch.inf)
    extents = zip(
        sequence_extents(packing.cu_q, packing.used_q), sequence_extents(packing.cu_k, packing.used_k), strict=True
    )
    for b, ((q_start, sq), (k_start, sk)) in enumerate(extents):
        (selected,) = ((rows >= q_start) & (rows < q_start + sq)).nonzero(as_tuple=True)
        if len(selected) == 0:
            continue
        keys = slice(k_start, k_start + sk)
        k, v = gather_cache(cache, b, 0, sk) if cache.page_size else (cache.k[keys], cache.v[keys])
        i = rows[selected] - q_start
        if tags is None:
            positions, mask = i + sk - sq, window_mask(options)
        else:
            positions, mask = i, tag_mask(tags.q[q_start:], tags.k[keys], tags.upper)
        out[selected], lse[:, selected] = _attend(q[rows[selected]], k, v, positions, mask, options, b)
    return out, lse


def decode(
    q: Tensor, cache: KVCache, lengths: Positions, leftpad: Tensor | None, options: ScoreOptions
) -> tuple[Tensor, Tensor]:
    """Return the output [b, sq, h, dv] and the log-sum-exp [b, h, sq] of attention over a KV cache."""
    ends = [lengths.offset + each for each in ([0] * len(q) if lengths.table is None else lengths.table.tolist())]
    contiguous = leftpad is None and cache.pages is None and cache.rows is None
    if len(q) > 1 and len(set(ends)) == 1 and contiguous and not options.has_tensors:
        return _decode_as_heads(q, cache, ends[0], options)
    results = []
    for b in range(len(q)):
        k, v = gather_cache(cache, b, 0 if leftpad is None else int(leftpad[b]), ends[b])
        results.append(_attend(q[b], k, v, _indices(q[b]) + len(k) - q.shape[1], window_mask(options), options, b))
    return _stack(results)


def _decode_as_heads(q: Tensor, cache: KVCache, end: int, options: ScoreOptions) -> tuple[Tensor, Tensor]:
    """Decode sequences of equal length by folding the batch into the heads, which is much faster than a loop."""
    outs, lses, (b, sq, h, _) = [], [], q.shape
    keys, values = cache.k[:b, :end], cache.v[:b, :end]
    positions, step = _indices(q[0]) + keys.shape[1] - sq, max(_MAX_SCORES_AT_ONCE // max(keys[0].numel(), 1), 1)
    for group in zip(q.split(step), keys.split(step), values.split(step), strict=True):
        queries, k, v = (x.transpose(0, 1).flatten(1, 2) for x in group)
        out, lse = _attend(queries, k, v, positions, window_mask(options), options)
        outs.append(out.unflatten(1, (-1, h)).transpose(0, 1))
        lses.append(lse.unflatten(0, (-1, h)))
    return torch.cat(outs), torch.cat(lses)


def sparse(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cache: KVCache,
    layouts: Layouts,
    lengths: Tensor,
    prompt: bool,
    rotary: Rotary | None,
    scale: float,
    rows: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Append k and v to the cache in place, then attend. Return the output and the caches."""
    rows = _indices(q[0]) if rows is None else rows
    out = q.new_zeros(len(q), len(rows), *q.shape[2:])
    listed = block_masks(layouts)[torch.arange(q.shape[2], device=q.device) % len(layouts.offsets)]

    def mask(p: Tensor, j: Tensor) -> Tensor:
        return (j <= p) & listed[:, p // layouts.block, j // layouts.block]

    for b, length in enumerate(lengths.tolist()):
        p = _indices(q[b]) + (0 if prompt else length - q.shape[1])
        real = (p >= 0) & (p < length)
        cache.k[b, p[real]], cache.v[b, p[real]] = rotate(k[b, real], p[real], rotary), v[b, real]
        selected = rows[real[rows]]
        queries, keys, values = rotate(q[b, selected], p[selected], rotary), cache.k[b, :length], cache.v[b, :length]
        out[b, real[rows]] = _attend(queries, keys, values, p[selected], mask, ScoreOptions(scale))[0]
    return out, cache.k, cache.v


def rotate(x: Tensor, positions: Tensor, rotary: Rotary | None) -> Tensor:
    """Apply rotary embedding to x [s, h, d], if `rotary` is given."""
    if rotary is None:
        return x
    cos, sin, pairs = rotary.cos[positions, None], rotary.sin[positions, None], rotary.cos.shape[1]
    a, b = (
        (slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2))
        if rotary.interleaved
        else (slice(pairs), slice(pairs, 2 * pairs))
    )
    out = x.clone()
    out[..., a], out[..., b] = x[..., a] * cos - x[..., b] * sin, x[..., b] * cos + x[..., a] * sin
    return out


def gather_cache(cache: KVCache, b: int, first: int, end: int) -> tuple[Tensor, Tensor]:
    """Return the keys and values in slots `first` to `end` of sequence b."""
    row = b if cache.rows is None else int(cache.rows[b])
    if cache.pages is None:
        return cache.k[row, first:end], cache.v[row, first:end]
    j = torch.arange(first, max(end, first), device=cache.k.device)
    place = cache.pages[row, j // cache.page_size], j % cache.page_size
    return cache.k[place], cache.v[place]


def block_masks(layouts: Layouts) -> Tensor:
    """Convert CSR layouts to masks [layouts, blocks, blocks], which are true where a block is listed."""
    blocks = layouts.offsets.shape[1] - 1
    masks = torch.zeros(len(layouts.offsets), blocks, blocks, dtype=torch.bool, device=layouts.offsets.device)
    for mask, offsets, columns in zip(masks, layouts.offsets, layouts.columns, strict=True):
        block_rows = torch.repeat_interleave(offsets.diff())
        mask[block_rows, columns[: len(block_rows)]] = True
    return masks


def _attend(
    q: Tensor, k: Tensor, v: Tensor, positions: Tensor, mask: Mask, options: ScoreOptions, b: int = 0
) -> tuple[Tensor, Tensor]:
    """Compute attention for sequence b, q [sq, h, d] over k and v [sk, hkv, d], a few rows at a time."""
    (_, h, d), (sk, hkv, dv) = q.shape, v.shape
    q = _descaled(q, options.q_descale, b, hkv)
    k, v = _descaled(k.to(q.dtype), options.k_descale, b, hkv), _descaled(v.to(q.dtype), options.v_descale, b, hkv)
    step = max(_MAX_SCORES_AT_ONCE // max(sk * h, 1), 1)
    outs, lses = [], []
    for part, p in zip(q.split(step), positions.split(step), strict=True):
        sq, visible = len(part), mask(p[:, None], _indices(k)[None, :])
        s = (part.transpose(0, 1).reshape(hkv, h // hkv * sq, d) @ k.permute(1, 2, 0)).view(h, sq, sk) * options.scale
        if options.softcap:
            s = options.softcap * torch.tanh(s / options.softcap)
        if options.slopes is not None:
            s = s - _per_head(options.slopes, b, h).to(s.dtype)[:, None, None] * (p[:, None] - _indices(k)).abs()
        s = s.masked_fill_(~visible, -torch.inf)
        if options.sinks is not None:
            s = torch.cat([s, options.sinks.to(s.dtype)[:, None, None].expand(h, sq, 1)], -1)
        weights = s.softmax(-1)[..., :sk].masked_fill(~visible.any(-1, keepdim=True), 0)
        outs.append((weights.reshape(hkv, h // hkv * sq, sk) @ v.transpose(0, 1)).view(h, sq, dv).transpose(0, 1))
        lses.append(s.logsumexp(-1))
    return torch.cat(outs), torch.cat(lses, 1)


def _per_head(x: Tensor, b: int, heads: int) -> Tensor:
    """Return row b of a tensor that broadcasts to [batch, heads]."""
    return (x[b if len(x) > 1 else 0] if x.dim() == 2 else x).expand(heads)


def _descaled(x: Tensor, descale: Tensor | None, b: int, hkv: int) -> Tensor:
    """Multiply x [s, heads, d] by sequence b's descale for each KV head."""
    if descale is None:
        return x
    return (x * _per_head(descale, b, hkv).repeat_interleave(x.shape[1] // hkv)[:, None]).to(x.dtype)


def window_mask(options: ScoreOptions) -> Mask:
    def mask(p: Tensor, j: Tensor) -> Tensor:
        visible = ((j - p <= options.right) | (options.right < 0)) & ((p - j <= options.left) | (options.left < 0))
        return visible & (j // options.chunk == p // options.chunk) if options.chunk else visible

    return mask


def tag_mask(q_tags: Tensor, k_tags: Tensor, upper: bool) -> Mask:
    return lambda i, j: (j == i) | ((j > i if upper else j < i) & ((k_tags[j] == 0) | (k_tags[j] == q_tags[i])))


def sequence_extents(cu: Tensor | None, used: Tensor | None) -> list[tuple[int, int]]:
    """Return each sequence's first row and length."""
    lengths = used.tolist() if used is not None else cu.diff().tolist() if cu is not None else []
    return list(zip([0] * len(lengths) if cu is None else cu.tolist(), lengths, strict=False))


def _indices(x: Tensor) -> Tensor:
    return torch.arange(len(x), device=x.device)


def _stack(results: list[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
    return torch.stack([out for out, _ in results]), torch.stack([lse for _, lse in results])
