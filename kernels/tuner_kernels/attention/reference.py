"""Attention in plain torch, in the dtype of its inputs. Each function takes what its launcher does.

With `rows`, sorted indices along the query axis, only those rows are computed.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from tuner_kernels.attention.cache import Cache, Rotary, Start
from tuner_kernels.attention.launch import Layouts, Packing, Tags
from tuner_kernels.attention.scoring import Scoring

# From a column of query positions and a row of key indices, what is seen: [sq, sk] or [h, sq, sk].
Mask = Callable[[Tensor, Tensor], Tensor]

_SCORES_AT_ONCE = 2**27


def dense(q: Tensor, k: Tensor, v: Tensor, scoring: Scoring, rows: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Output [b, sq, h, dv] and log-sum-exp [b, h, sq]."""
    rows = _all(q[0]) if rows is None else rows
    positions = rows + k.shape[1] - q.shape[1]
    return _stacked([_sequence(q[b, rows], k[b], v[b], positions, _band(scoring), scoring) for b in range(len(q))])


def varlen(
    q: Tensor, cache: Cache, packing: Packing, tags: Tags | None, scoring: Scoring, rows: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Output [tokens, h, dv] and log-sum-exp [h, tokens]. Rows that no sequence uses are zero."""
    rows = _all(q) if rows is None else rows
    out = q.new_zeros(len(rows), q.shape[1], cache.v.shape[-1])
    lse = q.new_full((q.shape[1], len(rows)), -torch.inf)
    extents = zip(_extents(packing.cu_q, packing.used_q), _extents(packing.cu_k, packing.used_k), strict=True)
    for b, ((q_start, sq), (k_start, sk)) in enumerate(extents):
        (mine,) = ((rows >= q_start) & (rows < q_start + sq)).nonzero(as_tuple=True)
        if len(mine) == 0:
            continue
        keys = slice(k_start, k_start + sk)
        k, v = gathered(cache, b, 0, sk) if cache.page else (cache.k[keys], cache.v[keys])
        i = rows[mine] - q_start
        if tags is None:
            positions, mask = i + sk - sq, _band(scoring)
        else:
            positions, mask = i, _tagged(tags.q[q_start:], tags.k[keys], tags.upper)
        out[mine], lse[:, mine] = _sequence(q[rows[mine]], k, v, positions, mask, scoring)
    return out, lse


def decode(q: Tensor, cache: Cache, lengths: Start, leftpad: Tensor | None, scoring: Scoring) -> tuple[Tensor, Tensor]:
    results = []
    for b in range(len(q)):
        end = lengths.offset + (0 if lengths.table is None else int(lengths.table[b]))
        k, v = gathered(cache, b, 0 if leftpad is None else int(leftpad[b]), end)
        results.append(_sequence(q[b], k, v, _all(q[b]) + len(k) - q.shape[1], _band(scoring), scoring))
    return _stacked(results)


def sparse(
    q: Tensor, k: Tensor, v: Tensor, cache: Cache, layouts: Layouts, lengths: Tensor, prompt: bool,
    rotary: Rotary | None, scale: float, rows: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """Appends in place. Returns the output and the caches."""
    rows = _all(q[0]) if rows is None else rows
    out = q.new_zeros(len(q), len(rows), *q.shape[2:])
    listed = block_masks(layouts)[torch.arange(q.shape[2], device=q.device) % len(layouts.offsets)]

    def mask(p: Tensor, j: Tensor) -> Tensor:
        return (j <= p) & listed[:, p // layouts.block, j // layouts.block]

    for b, length in enumerate(lengths.tolist()):
        p = _all(q[b]) + (0 if prompt else length - q.shape[1])
        real = (p >= 0) & (p < length)
        cache.k[b, p[real]], cache.v[b, p[real]] = rotate(k[b, real], p[real], rotary), v[b, real]
        mine = rows[real[rows]]
        queries, keys, values = rotate(q[b, mine], p[mine], rotary), cache.k[b, :length], cache.v[b, :length]
        out[b, real[rows]] = _sequence(queries, keys, values, p[mine], mask, Scoring(scale))[0]
    return out, cache.k, cache.v


def rotate(x: Tensor, positions: Tensor, rotary: Rotary | None) -> Tensor:
    """x is [s, h, d]."""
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


def gathered(cache: Cache, b: int, first: int, end: int) -> tuple[Tensor, Tensor]:
    """Slots `first` to `end` of sequence b."""
    row = b if cache.rows is None else int(cache.rows[b])
    if cache.pages is None:
        return cache.k[row, first:end], cache.v[row, first:end]
    j = torch.arange(first, max(end, first), device=cache.k.device)
    place = cache.pages[row, j // cache.page], j % cache.page
    return cache.k[place], cache.v[place]


def block_masks(layouts: Layouts) -> Tensor:
    """[layouts, blocks, blocks], true where a block is listed."""
    blocks = layouts.offsets.shape[1] - 1
    masks = torch.zeros(len(layouts.offsets), blocks, blocks, dtype=torch.bool, device=layouts.offsets.device)
    for mask, offsets, columns in zip(masks, layouts.offsets, layouts.columns, strict=True):
        block_rows = torch.repeat_interleave(offsets.diff())
        mask[block_rows, columns[: len(block_rows)]] = True
    return masks


def _sequence(
    q: Tensor, k: Tensor, v: Tensor, positions: Tensor, mask: Mask, scoring: Scoring
) -> tuple[Tensor, Tensor]:
    """q [sq, h, d] over k and v [sk, hkv, d], a few rows at a time."""
    (_, h, d), (sk, hkv, dv) = q.shape, v.shape
    step = max(_SCORES_AT_ONCE // max(sk * h, 1), 1)
    outs, lses = [], []
    for part, p in zip(q.split(step), positions.split(step), strict=True):
        sq, seen = len(part), mask(p[:, None], _all(k)[None, :])
        s = (part.transpose(0, 1).reshape(hkv, h // hkv * sq, d) @ k.permute(1, 2, 0)).view(h, sq, sk) * scoring.scale
        if scoring.softcap:
            s = scoring.softcap * torch.tanh(s / scoring.softcap)
        s = s.masked_fill_(~seen, -torch.inf)
        weights = s.softmax(-1).masked_fill_(~seen.any(-1, keepdim=True), 0)
        outs.append((weights.view(hkv, h // hkv * sq, sk) @ v.transpose(0, 1)).view(h, sq, dv).transpose(0, 1))
        lses.append(s.logsumexp(-1))
    return torch.cat(outs), torch.cat(lses, 1)


def _band(scoring: Scoring) -> Mask:
    def mask(p: Tensor, j: Tensor) -> Tensor:
        seen = ((j - p <= scoring.right) | (scoring.right < 0)) & ((p - j <= scoring.left) | (scoring.left < 0))
        return seen & (j // scoring.chunk == p // scoring.chunk) if scoring.chunk else seen

    return mask


def _tagged(q_tags: Tensor, k_tags: Tensor, upper: bool) -> Mask:
    return lambda i, j: (j == i) | ((j > i if upper else j < i) & ((k_tags[j] == 0) | (k_tags[j] == q_tags[i])))


def _extents(cu: Tensor | None, used: Tensor | None) -> list[tuple[int, int]]:
    lengths = used.tolist() if used is not None else cu.diff().tolist() if cu is not None else []
    return list(zip([0] * len(lengths) if cu is None else cu.tolist(), lengths, strict=False))


def _all(x: Tensor) -> Tensor:
    return torch.arange(len(x), device=x.device)


def _stacked(results: list[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
    return torch.stack([out for out, _ in results]), torch.stack([lse for _, lse in results])
