"""The two kernels of attention's backward pass. Each serves a batch of one length, and packed sequences.

With P = exp(S - lse) and delta = sum(dO * O) - dlse for each query, the scores' gradient is dS = P * (dO V^T - delta).
Then dQ = scale * dS K, dK = scale * dS^T Q, and dV = P^T dO.

A batch has no CuQ and CuK. For packed sequences, `sq` and `sk` are the tokens of all of them.
"""

import triton
import triton.language as tl

from tuner_kernels.attention.kernels.core import load_per_head, visible_range
from tuner_kernels.attention.kernels.prefill import first_tile, locate_packed_tile, sequence_extent
from tuner_kernels.attention_backward.kernels.core import accumulate, summarize_tags
from tuner_kernels.common.math import LOG2_E, grouped_order
from tuner_kernels.common.tiles import load_tile, matrix_view, store_tile

# In Lse2 and Delta, each sequence starts at a multiple of this many values, as TMA needs, and is padded with zeros.
STATS_ALIGNMENT = tl.constexpr(4)
_SIZES = ["seqs", "heads", "group", "sq", "sk", "stats_units", "heads_in_l2", "left", "right", "chunk"]


@triton.jit
def _locate_tile(Cu, seqs, heads, length, heads_in_l2, BLOCK: tl.constexpr, LAST_FIRST: tl.constexpr):
    """Return this program's sequence, head and first row."""
    if Cu is None:
        tiles = tl.cdiv(length, BLOCK)
        bh, tile = grouped_order(tl.program_id(0), seqs * heads, tiles, heads_in_l2)
        if LAST_FIRST:
            tile = tiles - 1 - tile
        seq, h, row = bh // heads, bh % heads, tile * BLOCK
    else:
        seq, h, row = locate_packed_tile(Cu, seqs, heads, BLOCK, LAST_FIRST)
    return seq, h, row


@triton.jit
def _extent(Cu, Used, seq, length):
    """Return a sequence's index on the tensors' batch axis, its first row, and its length."""
    if Cu is None:
        b, start = seq, seq * 0
    else:
        b = seq * 0
        start, length = sequence_extent(Cu, Used, seq)
    return b, start, length


@triton.jit
def _first_stats_unit(CuQ, seq):
    """Return where a sequence starts in a head's Lse2 and Delta, in units of their alignment."""
    if CuQ is None:
        unit = seq * 0
    else:
        unit = first_tile(CuQ, seq, STATS_ALIGNMENT)
    return unit


@triton.jit
def _queries_seeing(j, queries, offset, left, right, chunk):
    """Return the first query that sees key j, and one past the last. Query i is at position i + offset."""
    first = j - right - offset
    end = j * 0 + queries
    if left is not None:
        end = tl.minimum(j + left + 1 - offset, end)
    if chunk is not None:
        start = j // chunk * chunk - offset
        first, end = tl.maximum(first, start), tl.minimum(end, start + chunk)
    return tl.maximum(first, 0), tl.maximum(end, 0)


@triton.jit(do_not_specialize=[*_SIZES, "lse_head_stride", "lse_row_stride"])
def attention_dq_kernel(
    Q,
    q_strides,
    K,
    k_strides,
    V,
    v_strides,
    Out,
    o_strides,
    DOut,
    do_strides,
    DQ,
    dq_strides,
    Lse,
    DLse,  # with the strides of Lse, or None
    lse_head_stride,
    lse_row_stride,
    Lse2,  # [batch, heads, 1, _]: receives the log-sum-exp in base 2
    Delta,  # likewise
    DeltaOut,  # [batch, heads, sq] for the caller, or None
    CuQ,
    UsedQ,
    CuK,
    UsedK,
    QTags,
    KTags,
    Summary,  # of the keys' tags
    Slopes,  # ALiBi's, or None
    slope_strides,
    seqs,
    heads,
    group,
    sq,
    sk,
    stats_units,  # the length of a head's Lse2 and Delta, in units of their alignment
    heads_in_l2,
    left,
    right,
    chunk,
    scale,
    softcap,
    D: tl.constexpr,
    DV: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_DV: tl.constexpr,
    UPPER: tl.constexpr,  # queries see later keys, not earlier ones
    ZERO_DQ: tl.constexpr,  # dQ is only cleared, for the other kernel to add to
    DQ_BLOCK_M: tl.constexpr,
    DQ_BLOCK_N: tl.constexpr,
    LOADS: tl.constexpr,  # of the keys and values
    ROW_LOADS: tl.constexpr,  # of this program's own rows
    STORES: tl.constexpr,  # LOADS, unless its descriptors span all packed sequences
    PEEL: tl.constexpr,
):
    """Compute delta and dQ. Each program does DQ_BLOCK_M queries of one sequence and head."""
    M: tl.constexpr = DQ_BLOCK_M
    # Under a causal mask the last tiles take longest, so they start first.
    seq, h, row = _locate_tile(CuQ, seqs, heads, sq, heads_in_l2, M, LAST_FIRST=not UPPER)
    b, q_start, queries = _extent(CuQ, UsedQ, seq, sq)
    if row < queries:
        i, bh = row + tl.arange(0, M), (b * heads + h).to(tl.int64)
        o_view = matrix_view(Out, o_strides, b, h, q_start, queries, DV, M, BLOCK_DV, ROW_LOADS)
        do_view = matrix_view(DOut, do_strides, b, h, q_start, queries, DV, M, BLOCK_DV, ROW_LOADS)
        out = load_tile(o_view, row, 0, M, BLOCK_DV, ROW_LOADS, MASK_ROWS=True)
        do = load_tile(do_view, row, 0, M, BLOCK_DV, ROW_LOADS, MASK_ROWS=True)
        at = bh * lse_head_stride + (q_start + i).to(tl.int64) * lse_row_stride
        lse = tl.load(Lse + at, i < queries, 0.0)
        delta = tl.sum(out.to(tl.float32) * do.to(tl.float32), 1)
        q_view = matrix_view(Q, q_strides, b, h, q_start, queries, D, M, BLOCK_D, ROW_LOADS)
        q = load_tile(q_view, row, 0, M, BLOCK_D, ROW_LOADS, MASK_ROWS=True)
        if DLse is not None:
            delta -= tl.load(DLse + at, i < queries, 0.0)
        # A row that sees no key is masked whole. Finite values keep NaN out of its products.
        empty = lse == float("-inf")
        lse, delta = tl.where(empty, 0.0, lse * LOG2_E), tl.where(empty, 0.0, delta)
        at = (bh * stats_units + _first_stats_unit(CuQ, seq)) * STATS_ALIGNMENT + i
        padded = tl.cdiv(queries, STATS_ALIGNMENT) * STATS_ALIGNMENT
        tl.store(Lse2 + at, lse, i < padded)
        tl.store(Delta + at, delta, i < padded)
        if DeltaOut is not None:
            tl.store(DeltaOut + bh * sq + q_start + i, delta, i < queries)

        dq = tl.zeros((M, BLOCK_D), tl.float32)
        if not ZERO_DQ:
            _, k_start, keys = _extent(CuK, UsedK, seq, sk)
            k = matrix_view(K, k_strides, b, h // group, k_start, keys, D, DQ_BLOCK_N, BLOCK_D, LOADS)
            v = matrix_view(V, v_strides, b, h // group, k_start, keys, DV, DQ_BLOCK_N, BLOCK_DV, LOADS)

            offset, tags, summary, alibi, scales = keys - queries, (0,), (0,), (0,), (scale,)
            if QTags is not None:
                q_tags = tl.load(QTags + q_start + i, i < queries, 0)
                # Tag masks align top-left.
                offset, tags = 0, (i, q_tags, KTags + k_start)
                summary = summarize_tags(q_tags, row, Summary + 3 * first_tile(CuK, seq, DQ_BLOCK_N).to(tl.int64))
            if Slopes is not None:
                alibi = (load_per_head(Slopes, slope_strides, seq, h) * LOG2_E, i + offset)
            if softcap is not None:
                scales = (scale, softcap)
            first, end = visible_range(i + offset, keys, left, right, chunk)
            mask = (end,)
            if (left is not None) or (chunk is not None):
                mask = (end, first)
            dq = accumulate(
                (dq,),
                ((q, do), (k, v, keys), (lse, delta), mask, scales, alibi, tags, (0,)),
                visible_range(row + offset, keys, left, right, chunk),
                visible_range(tl.minimum(row + M, queries) - 1 + offset, keys, left, right, chunk),
                summary,
                DQ_BLOCK_N,
                LOADS,
                PEEL,
                READS_PAST_END=LOADS != STORES,
            )[0]
            dq *= scale
        store_tile(matrix_view(DQ, dq_strides, b, h, q_start, queries, D, M, BLOCK_D, STORES), row, 0, dq, STORES)


@triton.jit
def _add_head(
    acc, h, by_head, shared, M: tl.constexpr, LOADS: tl.constexpr, PEEL: tl.constexpr, READS_PAST_END: tl.constexpr
):
    """Add query head h's share to dK and dV. `by_head` says where each head's data is, and all use `shared`.

    `stats` is (Lse2, Delta, the sequence's first unit) if they are TMA descriptors. If they are pointers, it is
    (Lse2, Delta, the offset of head 0's first value, the units of one head).
    """
    q, do, sequence, stats, slopes, dq = by_head
    rows, mask, scales, tags, first_row_sees, last_row_sees, summary = shared
    b, start, queries = sequence
    DQ_STYLE: tl.constexpr = "tma" if LOADS == "tma" else "pointers"
    q_view = matrix_view(q[0], q[1], b, h, start, queries, q[2], M, rows[0].shape[1], LOADS)
    do_view = matrix_view(do[0], do[1], b, h, start, queries, do[2], M, rows[1].shape[1], LOADS)
    if len(stats) == 3:
        lse, delta = (stats[0], b, h, stats[2] * STATS_ALIGNMENT), (stats[1], b, h, stats[2] * STATS_ALIGNMENT)
    else:
        at = stats[2] + tl.cast(h, tl.int64) * stats[3] * STATS_ALIGNMENT
        lse, delta = (stats[0] + at,), (stats[1] + at,)
    alibi, atomic = (0,), (0,)
    if len(slopes) == 4:
        alibi = (load_per_head(slopes[0], slopes[1], slopes[2], h) * LOG2_E, slopes[3])
    if len(dq) == 2:
        dq_view = matrix_view(dq[0], dq[1], b, h, start, queries, q[2], M, rows[0].shape[1], DQ_STYLE)
        atomic = (dq_view, tl.trans(rows[0]))
    work = (rows, (q_view, do_view, queries), (lse, delta), mask, scales, alibi, tags, atomic)
    return accumulate(acc, work, first_row_sees, last_row_sees, summary, M, LOADS, PEEL, READS_PAST_END)


@triton.jit(do_not_specialize=[*_SIZES, "splits"])
def attention_dkdv_kernel(
    Q,
    q_strides,
    K,
    k_strides,
    V,
    v_strides,
    DOut,
    do_strides,
    DQ,  # in fp32, or None without ATOMIC
    dq_strides,
    DK,  # with `splits` heads for each KV head
    dk_strides,
    DVal,
    dv_strides,
    Lse2,  # from attention_dq_kernel
    Delta,
    CuQ,
    UsedQ,
    CuK,
    UsedK,
    QTags,
    KTags,
    Summary,  # of the queries' tags
    Slopes,
    slope_strides,
    seqs,
    heads,
    group,
    splits,  # how many programs share the query heads of one KV head
    sq,
    sk,
    stats_units,  # the length of a head's Lse2 and Delta, in units of their alignment
    heads_in_l2,
    left,
    right,
    chunk,
    scale,
    softcap,
    D: tl.constexpr,
    DV: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_DV: tl.constexpr,
    UPPER: tl.constexpr,
    ATOMIC: tl.constexpr,  # also add to dQ, without its scale
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    LOADS: tl.constexpr,  # of the queries and dO
    ROW_LOADS: tl.constexpr,
    STORES: tl.constexpr,
    STATS_TMA: tl.constexpr,  # Lse2 and Delta are TMA descriptors
    PEEL: tl.constexpr,
):
    """Compute dK and dV. Each program does BLOCK_N keys of one sequence and KV head, for some of its query heads."""
    N: tl.constexpr = BLOCK_N
    seq, part, row = _locate_tile(CuK, seqs, heads // group * splits, sk, heads_in_l2, N, LAST_FIRST=UPPER)
    b, k_start, keys = _extent(CuK, UsedK, seq, sk)
    if row < keys:
        _, q_start, queries = _extent(CuQ, UsedQ, seq, sq)
        j, kv_head, unit = row + tl.arange(0, N), part // splits, _first_stats_unit(CuQ, seq)
        k_view = matrix_view(K, k_strides, b, kv_head, k_start, keys, D, N, BLOCK_D, ROW_LOADS)
        v_view = matrix_view(V, v_strides, b, kv_head, k_start, keys, DV, N, BLOCK_DV, ROW_LOADS)
        k = load_tile(k_view, row, 0, N, BLOCK_D, ROW_LOADS, MASK_ROWS=True)
        v = load_tile(v_view, row, 0, N, BLOCK_DV, ROW_LOADS, MASK_ROWS=True)

        offset, tags, summary, scales = keys - queries, (0,), (0,), (scale,)
        if KTags is not None:
            k_tags = tl.load(KTags + k_start + j, j < keys, 0)
            offset, tags = 0, (j, k_tags, QTags + q_start)
            summary = summarize_tags(k_tags, row, Summary + 3 * first_tile(CuQ, seq, BLOCK_M).to(tl.int64))
        if softcap is not None:
            scales = (scale, softcap)
        first, end = _queries_seeing(j, queries, offset, left, right, chunk)
        lo, inner_hi = _queries_seeing(row, queries, offset, left, right, chunk)
        last_row_sees = _queries_seeing(tl.minimum(row + N, keys) - 1, queries, offset, left, right, chunk)
        if ATOMIC:
            # dQ sums over the keys, so those past the last must be masked in every tile.
            end, inner_hi = tl.where(j < keys, end, 0), tl.where(row + N <= keys, inner_hi, 0)

        stats, slopes, dq = (Lse2, Delta, unit), (0,), (0,)
        if not STATS_TMA:
            at = (b.to(tl.int64) * heads * stats_units + unit) * STATS_ALIGNMENT
            stats = (Lse2, Delta, at, stats_units)
        if Slopes is not None:
            slopes = (Slopes, slope_strides, seq, j - offset)
        if ATOMIC:
            dq = (DQ, dq_strides)
        by_head = ((Q, q_strides, D), (DOut, do_strides, DV), (b, q_start, queries), stats, slopes, dq)
        shared = ((k, v), (end, first), scales, tags, (lo, inner_hi), last_row_sees, summary)

        acc = (tl.zeros((N, BLOCK_D), tl.float32), tl.zeros((N, BLOCK_DV), tl.float32))
        first_head, end_head = part * group // splits, (part + 1) * group // splits
        if LOADS == "tma":
            # As in the main loop, what is hoisted would spill.
            for h in tl.range(first_head, end_head, disable_licm=True):
                acc = _add_head(acc, h, by_head, shared, BLOCK_M, LOADS, PEEL, READS_PAST_END=LOADS != STORES)
        else:
            for h in range(first_head, end_head):
                acc = _add_head(acc, h, by_head, shared, BLOCK_M, LOADS, PEEL, READS_PAST_END=False)

        dk_view = matrix_view(DK, dk_strides, b, part, k_start, keys, D, N, BLOCK_D, STORES)
        dv_view = matrix_view(DVal, dv_strides, b, part, k_start, keys, DV, N, BLOCK_DV, STORES)
        store_tile(dk_view, row, 0, acc[0] * scale, STORES)
        store_tile(dv_view, row, 0, acc[1], STORES)
