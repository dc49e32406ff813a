"""Kernels for attention within packed segments, under a triangular mask and per-token tags.

Query i sees key j if j == i, or if j lies in the triangle and its tag is the query's or 0. A first kernel summarises
each key tile's tags, so that the second can skip runs of tiles, or process them without loading their tags.
"""

import triton
import triton.language as tl

from tuner_kernels.attention.kernels.core import apply_mask, attn_fwd_inner, softmax_finalize, softmax_init
from tuner_kernels.attention.kernels.prefill import first_tile, locate_packed_tile, sequence_extent
from tuner_kernels.common.tiles import load_tile, matrix_view, store_tile

_INT64_MAX = tl.constexpr(2**63 - 1)
# How many key tiles' summaries are read at once.
_SCAN_TILES = tl.constexpr(128)
# The kinds of key tile: the tags hide all of it, some of it, or none of it.
_EMPTY, _PARTIAL, _FULL = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)


@triton.jit
def tag_range(tags, valid):
    """Return the least and the greatest of the valid tags."""
    return tl.min(tl.where(valid, tags, _INT64_MAX)), tl.max(tl.where(valid, tags, -_INT64_MAX - 1))


@triton.jit(do_not_specialize=["seqs"])
def tag_summary_kernel(Tags, Summary, Cu, seqs, BLOCK_N: tl.constexpr):
    """Store three numbers for each key tile: its least and greatest nonzero tag, and the count of nonzero tags."""
    b, _, n = locate_packed_tile(Cu, seqs, 1, BLOCK_N, LAST_FIRST=False)
    start = tl.load(Cu + b)
    length = tl.load(Cu + b + 1) - start
    if n < length:
        j = n + tl.arange(0, BLOCK_N)
        tags = tl.load(Tags + start + j, j < length, 0).to(tl.int64)
        least, greatest = tag_range(tags, tags != 0)
        entry = Summary + 3 * tl.program_id(0).to(tl.int64)
        tl.store(entry, least)
        tl.store(entry + 1, greatest)
        tl.store(entry + 2, tl.sum((tags != 0).to(tl.int64)))


@triton.jit
def _next_run(Summary, n, hi, diagonal, tail, q_range, BLOCK_N: tl.constexpr):
    """Return the kind of the key tile at n, and the end of the run of tiles of that kind. A run stops at `tail`."""
    t = tl.arange(0, _SCAN_TILES)
    start = n + t * BLOCK_N
    entry = Summary + 3 * (n // BLOCK_N + t)
    least, greatest = tl.load(entry, start < hi), tl.load(entry + 1, start < hi)
    nonzero = tl.load(entry + 2, start < hi)
    one_tag = (least == greatest) & (least == q_range[0]) & (least == q_range[1])
    disjoint = (
        (nonzero == BLOCK_N)
        & ((greatest < q_range[0]) | (least > q_range[1]))
        & ((start < diagonal[0]) | (start >= diagonal[1]))
    )
    kinds = tl.where((nonzero == 0) | one_tag, _FULL, tl.where(disjoint, _EMPTY, _PARTIAL))
    kind = tl.sum(tl.where(t == 0, kinds, 0))
    in_run = (start < hi) & (kinds == kind) & ((start < tail) | (t == 0))
    return kind, n + BLOCK_N * tl.min(tl.where(in_run, _SCAN_TILES, t))


@triton.jit
def _apply_tag_mask(s, n, mask):
    """Set the scores that the tags or the triangle hide to -inf."""
    end, first, i, q_tags, KTags, keys, kind = mask
    if kind == _PARTIAL:
        j = n + tl.arange(0, s.shape[1])
        tags = tl.load(KTags + j, j < keys, 0)[None, :]
        s = tl.where((tags == 0) | (tags == q_tags[:, None]) | (j[None, :] == i[:, None]), s, float("-inf"))
    return apply_mask(s, n, (end, first))


@triton.jit
def _attend_tagged(
    q,
    kv,
    tags,
    row,
    sq,
    keys,
    scale,
    softcap,
    BLOCK_N: tl.constexpr,
    BLOCK_DV: tl.constexpr,
    LOADS: tl.constexpr,
    UPPER: tl.constexpr,
):
    """Return the output and log-sum-exp of the query tile at `row`, going through its key tiles run by run."""
    QTags, KTags, Summary = tags
    i = row + tl.arange(0, q.shape[0])
    q_tags = tl.load(QTags + i, i < sq, 0)
    q_range = tag_range(q_tags.to(tl.int64), i < sq)
    # The range of key tiles that the diagonal crosses.
    diagonal = (row // BLOCK_N * BLOCK_N, tl.cdiv(tl.minimum(row + q.shape[0], sq), BLOCK_N) * BLOCK_N)
    whole_tiles_end = keys // BLOCK_N * BLOCK_N
    if UPPER:
        n, hi, end, first = diagonal[0], keys, i * 0 + keys, i
        bounds = (diagonal[1], whole_tiles_end, keys)
    else:
        n, hi, end, first = row * 0, tl.minimum(diagonal[1], keys), tl.minimum(i + 1, keys), i * 0
        bounds = (0, tl.minimum(diagonal[0], whole_tiles_end), keys)
    # A TMA descriptor reads on into the next segment, so the values of a last, partial tile must be zeroed.
    tail = whole_tiles_end if LOADS == "tma" else keys
    MASK_TILES: tl.constexpr = "tail" if LOADS == "tma" else "all"

    acc, m_i, l_i = softmax_init(q.shape[0], BLOCK_DV)
    while n < hi:
        kind, stop = _next_run(Summary, n, hi, diagonal, tail, q_range, BLOCK_N)
        state, mask = (acc, m_i, l_i), (end, first, i, q_tags, KTags, keys, kind)
        if (kind == _FULL) & (n < tail):
            acc, m_i, l_i = attn_fwd_inner(
                state, q, kv, n, stop, bounds, (end, first), (scale,), softcap, BLOCK_N, 0, LOADS, apply_mask, "edges"
            )
        elif kind != _EMPTY:
            acc, m_i, l_i = attn_fwd_inner(
                state, q, kv, n, stop, bounds, mask, (scale,), softcap, BLOCK_N, 0, LOADS, _apply_tag_mask, MASK_TILES
            )
        n = stop
    return softmax_finalize((acc, m_i, l_i))


@triton.jit(do_not_specialize=["seqs", "heads", "group"])
def segment_attention_kernel(
    Q,
    q_strides,
    K,
    k_strides,
    V,
    v_strides,
    Out,
    o_strides,
    Lse,  # [tokens, heads], or None
    CuQ,
    UsedQ,
    CuK,
    UsedK,
    QTags,
    KTags,
    Summary,  # from tag_summary_kernel
    seqs,
    heads,
    group,
    scale,
    softcap,
    D: tl.constexpr,
    DV: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_DV: tl.constexpr,
    UPPER: tl.constexpr,  # queries see later keys, not earlier ones
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    LOADS: tl.constexpr,
    PEEL: tl.constexpr,
):
    """Compute tag-masked attention. Each program does BLOCK_M queries of one segment and head."""
    STORES: tl.constexpr = "pointers" if LOADS == "tma" else LOADS
    b, h, row = locate_packed_tile(CuQ, seqs, heads, BLOCK_M, LAST_FIRST=not UPPER)
    q_start, sq = sequence_extent(CuQ, UsedQ, b)
    if row < sq:
        k_start, sk = sequence_extent(CuK, UsedK, b)
        q_view = matrix_view(Q, q_strides, 0, h, q_start, sq, D, BLOCK_M, BLOCK_D, LOADS)
        q = load_tile(q_view, row, 0, BLOCK_M, BLOCK_D, LOADS, MASK_ROWS=True)
        k = matrix_view(K, k_strides, 0, h // group, k_start, sk, D, BLOCK_N, BLOCK_D, LOADS)
        v = matrix_view(V, v_strides, 0, h // group, k_start, sk, DV, BLOCK_N, BLOCK_DV, LOADS)
        tags = (QTags + q_start, KTags + k_start, Summary + 3 * first_tile(CuK, b, BLOCK_N).to(tl.int64))
        out, lse = _attend_tagged(q, (k, v), tags, row, sq, sk, scale, softcap, BLOCK_N, BLOCK_DV, LOADS, UPPER)

        store_tile(matrix_view(Out, o_strides, 0, h, q_start, sq, DV, BLOCK_M, BLOCK_DV, STORES), row, 0, out, STORES)
        if Lse is not None:
            i = row + tl.arange(0, BLOCK_M)
            tl.store(Lse + (q_start + i).to(tl.int64) * heads + h, lse, i < sq)
