"""Kernels for decoding: attention of a few new queries over a KV cache, and the combine step of split-KV."""

import triton
import triton.language as tl

from tuner_kernels.attention.kernels.core import add_sinks, attend_window, load_per_head, scoring_of
from tuner_kernels.attention.kernels.prefill import sequence_extent, sequence_of_row
from tuner_kernels.common.math import gdc_launch_dependents, gdc_wait
from tuner_kernels.common.tiles import cache_view, load_tile, matrix_view


@triton.jit(
    do_not_specialize=[
        "pages_stride",
        "length_offset",
        "capacity",
        "batch",
        "out_rows",
        "row_blocks",
        "sq",
        "heads",
        "group",
        "packed_heads",
        "splits",
        "left",
        "right",
        "chunk",
    ]
)
def decode_attention_kernel(
    Q,
    q_strides,
    K,
    k_strides,
    V,
    v_strides,
    Out,  # [splits, batch, sq, heads, DV]
    Lse,  # [splits, batch, heads, sq], or None
    CuQ,  # cu_seqlens_q, or None. With it, Q, Out and Lse have a batch of one, which holds packed sequences
    UsedQ,  # seqused_q, or None
    out_rows,  # with CuQ, the tokens of Out and Lse
    row_blocks,  # with CuQ, see _locate_packed_queries
    Lengths,  # sequence b has Lengths[b] + length_offset keys; None counts as 0
    Rows,  # cache_batch_idx, or None
    Leftpad,  # cache_leftpad, or None
    Pages,  # the page table, or None
    pages_stride,
    length_offset,
    capacity,
    batch,
    sq,
    heads,
    group,  # query heads for each KV head
    packed_heads,  # query heads in one tile: `group` with GQA packing, or else 1
    splits,
    left,
    right,
    chunk,
    scale,
    softcap,
    Sinks,
    Slopes,
    slope_strides,
    QDescale,
    KDescale,
    VDescale,
    descale_strides,
    D: tl.constexpr,
    DV: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_DV: tl.constexpr,
    PAGE: tl.constexpr,
    SM: tl.constexpr,
    Q_ROW_AXIS: tl.constexpr,  # if not 0, a tile's rows all lie along this axis of Q, so a descriptor can load them
    SKIP_LONGER: tl.constexpr,  # packed sequences of over sq queries are left to the prefill kernel
    OUT_BY_SEQUENCE: tl.constexpr,  # packed sequence b's rows of Out start at b * sq
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    LOADS: tl.constexpr,
    PEEL: tl.constexpr,
):
    """Compute attention of new queries over a KV cache. Each program does one query tile and one split of the keys.

    Row r of the query tiles is token r // packed_heads, of head r % packed_heads among those that share keys.
    """
    gdc_launch_dependents(SM)
    KV_LOADS: tl.constexpr = ("paged_descriptors" if LOADS == "descriptors" else "paged") if PAGE else LOADS
    tiles, head_groups = tl.cdiv(sq * packed_heads, BLOCK_M), heads // packed_heads
    # Heads are the fastest axis, because their keys are adjacent in memory.
    index = tl.program_id(0)
    head, index = index % head_groups * packed_heads, index // head_groups
    row, index = index % tiles * BLOCK_M, index // tiles
    split, b = index % splits, index // splits

    # This program computes `count` of the sequence's `length` queries, after the first `done`.
    q_batch, q_start, length, done, count = b, 0, sq, 0, sq
    out_batch, out_start, out_sizes = b, 0, (batch, sq, heads)
    if CuQ is not None:
        b, q_start, length, done = _locate_packed_queries(CuQ, UsedQ, b, batch, sq, row_blocks, SKIP_LONGER)
        q_batch, count = 0, tl.minimum(length - done, sq)
        out_batch, out_start, out_sizes = 0, b * sq if OUT_BY_SEQUENCE else q_start, (1, out_rows, heads)
        if row >= count * packed_heads:
            return

    keys, first, cache_row = length_offset, 0, b
    if Lengths is not None:
        keys += tl.load(Lengths + b)
    keys = tl.minimum(keys, capacity)
    if Leftpad is not None:
        first = tl.load(Leftpad + b)
        keys = tl.maximum(keys - first, 0)
    if Rows is not None:
        cache_row = tl.load(Rows + b)
    pages = 0
    if PAGE:
        pages = Pages + cache_row.to(tl.int64) * pages_stride
    k = cache_view(K, k_strides, pages, cache_row, head // group, first, keys, D, BLOCK_N, BLOCK_D, KV_LOADS, PAGE)
    v = cache_view(V, v_strides, pages, cache_row, head // group, first, keys, DV, BLOCK_N, BLOCK_DV, KV_LOADS, PAGE)

    r, c = row + tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_D)[None, :]
    token, h = r // packed_heads, head + r % packed_heads
    queries = Q + tl.cast(q_start + done, tl.int64) * q_strides[2]
    if Q_ROW_AXIS:
        # Intel's compiler would keep gathered queries in shared memory, and read them again for each key tile.
        strides = (q_strides[0], q_strides[1], q_strides[Q_ROW_AXIS])
        view = matrix_view(queries, strides, q_batch, head, 0, count * packed_heads, D, BLOCK_M, BLOCK_D, LOADS)
        q = load_tile(view, row, 0, BLOCK_M, BLOCK_D, LOADS, MASK_ROWS=True)
    else:
        starts = (
            tl.cast(q_batch, tl.int64) * q_strides[0]
            + h.to(tl.int64) * q_strides[1]
            + token.to(tl.int64) * q_strides[2]
        )
        q = tl.load(queries + starts[:, None] + c, (token < count)[:, None] & (c < D), 0.0)
    shift = keys - length + done
    positions = (
        token + shift,
        row // packed_heads + shift,
        tl.minimum((row + BLOCK_M - 1) // packed_heads, count - 1) + shift,
    )
    scoring = scoring_of(
        scale, Slopes, slope_strides, QDescale, KDescale, descale_strides, b, h, head // group, positions[0]
    )
    out, lse = attend_window(
        q,
        (k, v),
        positions,
        keys=keys,
        split=(split, splits),
        left=left,
        right=right,
        chunk=chunk,
        scoring=scoring,
        softcap=softcap,
        BLOCK_N=BLOCK_N,
        SPARSE_BLOCK=0,
        BLOCK_DV=BLOCK_DV,
        LOADS=KV_LOADS,
        PEEL=PEEL,
        READS_PAST_END=KV_LOADS == "tma",
    )
    if Sinks is not None:
        # Only the first split counts the sink.
        out, lse = add_sinks(out, lse, tl.where(split == 0, tl.load(Sinks + h).to(tl.float32), float("-inf")))
    if VDescale is not None:
        out *= load_per_head(VDescale, descale_strides[2], b, head // group)
    store_split(Out, Lse, out, lse, split, out_batch, h, out_start + done + token, token < count, out_sizes, DV)


@triton.jit
def _packed_queries(CuQ, UsedQ, b, sq, SKIP_LONGER: tl.constexpr):
    """Return the row of sequence b's first query, and how many of its queries the decode kernel computes."""
    start, length = sequence_extent(CuQ, UsedQ, b)
    if SKIP_LONGER:
        length = tl.where(length <= sq, length, 0)
    return start, length


@triton.jit
def _locate_packed_queries(CuQ, UsedQ, index, seqs, sq, row_blocks, SKIP_LONGER: tl.constexpr):
    """Return a batch index's sequence, that sequence's first row and length, and its first query to compute.

    Each index computes up to sq queries of one sequence, and sequences may have any length. So Q is cut into
    `row_blocks` blocks of sq rows. Index i < row_blocks takes the sequence that holds block i's first row, from its
    next multiple of sq queries on. Index row_blocks + b takes the start of sequence b, if that lies inside a block.
    An index with no work gets a length of 0. A loop over the queries would be simpler, but costs many registers.
    """
    b, row = index - row_blocks, index * sq
    if index < row_blocks:
        # Where all sequences have sq queries, the search is skipped.
        b = tl.minimum(index, seqs - 1)
        if (tl.load(CuQ + b) > row) | (tl.load(CuQ + b + 1) <= row):
            b = sequence_of_row(CuQ, seqs, row)
    start, length = _packed_queries(CuQ, UsedQ, b, sq, SKIP_LONGER)
    done = tl.where(index < row_blocks, tl.cdiv(tl.maximum(row - start, 0), sq) * sq, 0)
    if not SKIP_LONGER:
        length = tl.where(tl.where(index < row_blocks, start <= row, start % sq != 0), length, 0)
    return b, start, length, done


@triton.jit
def store_split(Out, Lse, out, lse, split, b, h, token, valid, sizes, DV: tl.constexpr):
    """Store a tile's valid rows in Out [splits, batch, tokens, heads, DV] and Lse [splits, batch, heads, tokens]."""
    batch, tokens, heads = sizes
    b = (split * batch + b).to(tl.int64)
    c = tl.arange(0, out.shape[1])[None, :]
    rows = Out + ((b * tokens + token) * heads + h) * DV
    tl.store(rows[:, None] + c, out.to(Out.dtype.element_ty), valid[:, None] & (c < DV))
    if Lse is not None:
        tl.store(Lse + (b * heads + h) * tokens + token, lse, valid)


@triton.jit(do_not_specialize=["splits", "rows", "tokens", "heads"])
def combine_kernel(
    PartialOut,
    PartialLse,  # -inf for a split that saw no key
    Out,
    Lse,
    splits,
    rows,  # batch * tokens * heads
    tokens,
    heads,
    DV: tl.constexpr,
    BLOCK_SPLITS: tl.constexpr,
    BLOCK_DV: tl.constexpr,
    SM: tl.constexpr,
):
    """Average the splits' outputs, weighted by their log-sum-exp. Each program does BLOCK_DV columns of one row."""
    PROGRAMS_PER_ROW: tl.constexpr = (DV + BLOCK_DV - 1) // BLOCK_DV
    row = (tl.program_id(0) // PROGRAMS_PER_ROW).to(tl.int64)
    c = tl.program_id(0) % PROGRAMS_PER_ROW * BLOCK_DV + tl.arange(0, BLOCK_DV)
    lse_index = (row // (tokens * heads) * heads + row % heads) * tokens + row // heads % tokens
    split = tl.arange(0, BLOCK_SPLITS).to(tl.int64)
    gdc_wait(SM)
    _combine_row(PartialOut, PartialLse, Out, Lse, (row, lse_index), (row, lse_index), split, splits, rows, c, DV)


@triton.jit(do_not_specialize=["splits", "partial_rows", "tokens", "sq", "heads"])
def packed_combine_kernel(
    PartialOut,  # [splits, partial_rows, heads, DV]
    PartialLse,  # [splits, heads, partial_rows]
    Out,  # [tokens, heads, DV]
    Lse,  # [heads, tokens], or None
    CuQ,
    UsedQ,
    splits,
    partial_rows,
    tokens,
    sq,
    heads,
    DV: tl.constexpr,
    BLOCK_SPLITS: tl.constexpr,
    BLOCK_DV: tl.constexpr,
    SM: tl.constexpr,
    SKIP_LONGER: tl.constexpr,  # as for the decode kernel. Sequence b's partial rows then start at b * sq
):
    """Combine the splits of packed queries. Each program does BLOCK_DV columns of one sequence and head."""
    PROGRAMS_PER_ROW: tl.constexpr = (DV + BLOCK_DV - 1) // BLOCK_DV
    c = tl.program_id(0) % PROGRAMS_PER_ROW * BLOCK_DV + tl.arange(0, BLOCK_DV)
    index = tl.program_id(0) // PROGRAMS_PER_ROW
    b, h = index // heads, (index % heads).to(tl.int64)
    split = tl.arange(0, BLOCK_SPLITS).to(tl.int64)
    gdc_wait(SM)
    start, length = _packed_queries(CuQ, UsedQ, b, sq, SKIP_LONGER)
    partial_start = b * sq if SKIP_LONGER else start
    for token in range(length):
        i, j = (partial_start + token).to(tl.int64), (start + token).to(tl.int64)
        source, target = (i * heads + h, h * partial_rows + i), (j * heads + h, h * tokens + j)
        _combine_row(PartialOut, PartialLse, Out, Lse, source, target, split, splits, partial_rows * heads, c, DV)


@triton.jit
def _combine_row(PartialOut, PartialLse, Out, Lse, source, target, split, splits, rows, c, DV: tl.constexpr):
    """Combine columns c of one row. `source` and `target` are each (row of the output, index of the log-sum-exp)."""
    lse = tl.load(PartialLse + split * rows + source[1], split < splits, float("-inf"))
    outs = tl.load(PartialOut + (split * rows + source[0])[:, None] * DV + c, (split < splits)[:, None] & (c < DV), 0.0)

    lse_max = tl.max(lse)
    empty = lse_max == float("-inf")
    weights = tl.exp(lse - tl.where(empty, 0.0, lse_max))
    weight_sum = tl.where(empty, 1.0, tl.sum(weights))
    tl.store(
        Out + target[0] * DV + c, (tl.sum(outs * weights[:, None], 0) / weight_sum).to(Out.dtype.element_ty), c < DV
    )
    if Lse is not None:
        tl.store(Lse + target[1], lse_max + tl.log(weight_sum))
