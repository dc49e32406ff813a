"""Attention within packed segments, under a triangle and tags.

Key j is seen by query i if j == i, or if it lies on the triangle's side and its tag is the query's or 0. A first kernel
sums up each key tile's tags, so that the second can skip runs of tiles, or take them with no look at tags.
"""

import triton
import triton.language as tl

from tuner_kernels.jit import band, softmax
from tuner_kernels.jit.packing import extent, first_tile, place
from tuner_kernels.jit.sweep import sweep
from tuner_kernels.jit.tiles import load, matrix, store

_NO_TAG = tl.constexpr(2**63 - 1)
_SCAN = tl.constexpr(128)
_SKIP, _TAGGED, _CLEAR = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)


@triton.jit
def _tag_range(tags, counted):
    return tl.min(tl.where(counted, tags, _NO_TAG)), tl.max(tl.where(counted, tags, -_NO_TAG - 1))


@triton.jit(do_not_specialize=["seqs"])
def tag_summary_kernel(Tags, Summary, Cu, seqs, N: tl.constexpr):
    """For each key tile: its least and greatest tag other than 0, and how many tags are not 0."""
    b, _, n = place(Cu, seqs, 1, N, False)
    start = tl.load(Cu + b)
    length = tl.load(Cu + b + 1) - start
    if n < length:
        j = n + tl.arange(0, N)
        tags = tl.load(Tags + start + j, j < length, 0).to(tl.int64)
        least, greatest = _tag_range(tags, tags != 0)
        entry = Summary + 3 * tl.program_id(0).to(tl.int64)
        tl.store(entry, least)
        tl.store(entry + 1, greatest)
        tl.store(entry + 2, tl.sum((tags != 0).to(tl.int64)))


@triton.jit
def _run(Summary, n, hi, diagonal, ragged, q_range, N: tl.constexpr):
    """What the tile at n needs, and where the run of tiles that need the same ends. A run stops short of `ragged`."""
    t = tl.arange(0, _SCAN)
    at = n + t * N
    entry = Summary + 3 * (n // N + t)
    least, greatest, tagged = tl.load(entry, at < hi), tl.load(entry + 1, at < hi), tl.load(entry + 2, at < hi)
    shared = (least == greatest) & (least == q_range[0]) & (least == q_range[1])
    apart = (
        (tagged == N) & ((greatest < q_range[0]) | (least > q_range[1])) & ((at < diagonal[0]) | (at >= diagonal[1]))
    )
    need = tl.where((tagged == 0) | shared, _CLEAR, tl.where(apart, _SKIP, _TAGGED))
    first = tl.sum(tl.where(t == 0, need, 0))
    same = (at < hi) & (need == first) & ((at < ragged) | (t == 0))
    return first, n + N * tl.min(tl.where(same, _SCAN, t))


@triton.jit
def _hide_by_tags(s, n, mask):
    end, first, i, q_tags, KTags, keys, need = mask
    if need == _TAGGED:
        j = n + tl.arange(0, s.shape[1])
        tags = tl.load(KTags + j, j < keys, 0)[None, :]
        s = tl.where((tags == 0) | (tags == q_tags[:, None]) | (j[None, :] == i[:, None]), s, float("-inf"))
    return band.hide(s, n, (end, first))


@triton.jit
def _attend(
    q, source, tags, row, sq, keys, scale, softcap,
    N: tl.constexpr, DV: tl.constexpr, LOADS: tl.constexpr, UPPER: tl.constexpr,
):  # fmt: skip
    QTags, KTags, Summary = tags
    i = row + tl.arange(0, q.shape[0])
    q_tags = tl.load(QTags + i, i < sq, 0)
    q_range = _tag_range(q_tags.to(tl.int64), i < sq)
    diagonal, whole = (row // N * N, tl.cdiv(tl.minimum(row + q.shape[0], sq), N) * N), keys // N * N
    if UPPER:
        n, hi, end, first = diagonal[0], keys, i * 0 + keys, i
        bounds = (diagonal[1], whole, keys)
    else:
        n, hi, end, first = row * 0, tl.minimum(diagonal[1], keys), tl.minimum(i + 1, keys), i * 0
        bounds = (0, tl.minimum(diagonal[0], whole), keys)
    # A host-made descriptor reads on into the next segment, so there the last tile needs care.
    ragged = whole if LOADS == "tma" else keys
    WHICH: tl.constexpr = "tail" if LOADS == "tma" else "all"

    acc, m, total = softmax.begin(q.shape[0], DV)
    while n < hi:
        need, stop = _run(Summary, n, hi, diagonal, ragged, q_range, N)
        state, mask = (acc, m, total), (end, first, i, q_tags, KTags, keys, need)
        if (need == _CLEAR) & (n < ragged):
            acc, m, total = sweep(
                state, q, source, n, stop, bounds, (end, first), scale, softcap, N, 0, LOADS, band.hide, "edges"
            )
        elif need != _SKIP:
            acc, m, total = sweep(
                state, q, source, n, stop, bounds, mask, scale, softcap, N, 0, LOADS, _hide_by_tags, WHICH
            )
        n = stop
    return softmax.finish((acc, m, total))


@triton.jit(do_not_specialize=["seqs", "heads", "group"])
def segment_attention_kernel(
    Q, q_strides, K, k_strides, V, v_strides, Out, o_strides, Lse,
    CuQ, UsedQ, CuK, UsedK, QTags, KTags, Summary, seqs, heads, group, scale, softcap,
    D: tl.constexpr, DV: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_DV: tl.constexpr, UPPER: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, LOADS: tl.constexpr, PEEL: tl.constexpr,
):  # fmt: skip
    STORES: tl.constexpr = "pointers" if LOADS == "tma" else LOADS
    b, h, row = place(CuQ, seqs, heads, BLOCK_M, not UPPER)
    q_start, sq = extent(CuQ, UsedQ, b)
    if row < sq:
        k_start, sk = extent(CuK, UsedK, b)
        q = load(
            matrix(Q, q_strides, 0, h, q_start, sq, D, BLOCK_M, BLOCK_D, LOADS), row, 0, BLOCK_M, BLOCK_D, LOADS, True
        )
        k = matrix(K, k_strides, 0, h // group, k_start, sk, D, BLOCK_N, BLOCK_D, LOADS)
        v = matrix(V, v_strides, 0, h // group, k_start, sk, DV, BLOCK_N, BLOCK_DV, LOADS)
        tags = (QTags + q_start, KTags + k_start, Summary + 3 * first_tile(CuK, b, BLOCK_N).to(tl.int64))
        out, lse = _attend(q, (k, v), tags, row, sq, sk, scale, softcap, BLOCK_N, BLOCK_DV, LOADS, UPPER)

        store(matrix(Out, o_strides, 0, h, q_start, sq, DV, BLOCK_M, BLOCK_DV, STORES), row, 0, out, STORES)
        if Lse is not None:
            i = row + tl.arange(0, BLOCK_M)
            tl.store(Lse + (q_start + i).to(tl.int64) * heads + h, lse, i < sq)
