"""Flash attention kernels for whole sequences: a batch of one length, or packed sequences of any lengths.

Packed sequences need no table of tiles from the host. Sequence b's tiles of BLOCK rows are numbered from
cu[b] // BLOCK + b, which leaves at most one number unused in each sequence, however skewed the lengths are.
"""

import triton
import triton.language as tl

from tuner_kernels.attention.kernels.core import add_sinks, attend_window, load_per_head, scoring_of
from tuner_kernels.common.math import grouped_order
from tuner_kernels.common.tiles import cache_view, load_tile, matrix_view, store_tile


@triton.jit(do_not_specialize=["batch", "heads", "group", "sq", "sk", "heads_in_l2", "left", "right", "chunk"])
def dense_attention_kernel(
    Q,
    q_strides,
    K,
    k_strides,
    V,
    v_strides,
    Out,
    o_strides,
    Lse,  # [batch, heads, sq], or None
    batch,
    heads,
    group,  # query heads for each KV head
    sq,
    sk,
    heads_in_l2,  # how many heads run at the same time, so that their keys and values stay in the L2 cache
    left,
    right,
    chunk,
    scale,
    softcap,
    Sinks,  # [heads], or None
    Slopes,  # ALiBi's, [batch, heads], or None
    slope_strides,
    QDescale,  # [batch, KV heads], or None
    KDescale,
    VDescale,
    descale_strides,  # a pair for each of the three
    D: tl.constexpr,
    DV: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_DV: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    LOADS: tl.constexpr,
    PEEL: tl.constexpr,
):
    """Compute attention for a batch of equal-length sequences. Each program does BLOCK_M queries of one head."""
    tiles = tl.cdiv(sq, BLOCK_M)
    bh, tile = grouped_order(tl.program_id(0), batch * heads, tiles, heads_in_l2)
    b, h = bh // heads, bh % heads
    # Under a causal mask the last tiles take longest, so they start first.
    row = (tiles - 1 - tile) * BLOCK_M

    q_view = matrix_view(Q, q_strides, b, h, 0, sq, D, BLOCK_M, BLOCK_D, LOADS)
    q = load_tile(q_view, row, 0, BLOCK_M, BLOCK_D, LOADS, MASK_ROWS=True)
    k = matrix_view(K, k_strides, b, h // group, 0, sk, D, BLOCK_N, BLOCK_D, LOADS)
    v = matrix_view(V, v_strides, b, h // group, 0, sk, DV, BLOCK_N, BLOCK_DV, LOADS)
    i = row + tl.arange(0, BLOCK_M)
    positions = (i + sk - sq, row + sk - sq, tl.minimum(row + BLOCK_M, sq) - 1 + sk - sq)
    scoring = scoring_of(
        scale, Slopes, slope_strides, QDescale, KDescale, descale_strides, b, h, h // group, positions[0]
    )
    out, lse = attend_window(
        q,
        (k, v),
        positions,
        keys=sk,
        split=(0,),
        left=left,
        right=right,
        chunk=chunk,
        scoring=scoring,
        softcap=softcap,
        BLOCK_N=BLOCK_N,
        SPARSE_BLOCK=0,
        BLOCK_DV=BLOCK_DV,
        LOADS=LOADS,
        PEEL=PEEL,
        READS_PAST_END=False,
    )
    if Sinks is not None:
        out, lse = add_sinks(out, lse, tl.load(Sinks + h))
    if VDescale is not None:
        out *= load_per_head(VDescale, descale_strides[2], b, h // group)

    store_tile(matrix_view(Out, o_strides, b, h, 0, sq, DV, BLOCK_M, BLOCK_DV, LOADS), row, 0, out, LOADS)
    if Lse is not None:
        tl.store(Lse + bh.to(tl.int64) * sq + i, lse, i < sq)


@triton.jit
def first_tile(Cu, b, BLOCK: tl.constexpr):
    """Return the number of sequence b's first tile."""
    return tl.load(Cu + b) // BLOCK + b


@triton.jit
def find_sequence(Cu, seqs, tile, BLOCK: tl.constexpr):
    """Find the sequence that a tile number belongs to, by binary search."""
    lo, hi = tile * 0, tile * 0 + seqs
    while hi - lo > 1:
        middle = (lo + hi) // 2
        reached = first_tile(Cu, middle, BLOCK) <= tile
        lo, hi = tl.where(reached, middle, lo), tl.where(reached, hi, middle)
    return lo


@triton.jit
def sequence_of_row(Cu, seqs, row):
    """Find the last sequence that starts at or before a row, or else sequence 0. `row` may be a vector."""
    lo, count = row * 0, seqs
    while count > 1:
        half = count // 2
        lo = tl.where(tl.load(Cu + lo + half) <= row, lo + half, lo)
        count -= half
    return lo


@triton.jit
def locate_packed_tile(Cu, seqs, heads, BLOCK: tl.constexpr, LAST_FIRST: tl.constexpr):
    """Return this program's sequence, head and first row. One head's tiles are adjacent, since they share keys."""
    b = find_sequence(Cu, seqs, tl.program_id(0) // heads, BLOCK)
    base = first_tile(Cu, b, BLOCK)
    tiles = first_tile(Cu, b + 1, BLOCK) - base
    index = tl.program_id(0) - base * heads
    h, tile = index // tiles, index % tiles
    if LAST_FIRST:
        tile = tiles - 1 - tile
    # Programs before the first sequence or past the last get a row beyond any length, and so do nothing.
    return b, h, tl.where((index >= 0) & (h < heads), tile * BLOCK, 2**31 - 1)


@triton.jit
def _locate_tile_beside_decodes(Cu, seqs, tokens, heads, BLOCK: tl.constexpr):
    """Return this program's sequence, head and first row, with no search for a sequence's first tile.

    The last `seqs * heads` programs compute each sequence's first tile, so those of a decode exit quickly. The others
    each take a block of packed rows, and compute any other tile that starts in it. Later rows start first.
    """
    program, heads = tl.program_id(0).to(tl.uint32), tl.cast(heads, tl.uint32)
    index, h = (program // heads).to(tl.int32), (program % heads).to(tl.int32)
    block = tokens // BLOCK - index
    b, row = seqs - 1 + block, 0
    if block > 0:
        b = sequence_of_row(Cu, seqs, block * BLOCK)
        before = (block * BLOCK - tl.load(Cu + b)).to(tl.int32)
        row = tl.where(before > 0, tl.cdiv(before, BLOCK) * BLOCK, 2**31 - 1)
    return b, h, row


@triton.jit
def sequence_extent(Cu, Used, b):
    """Return sequence b's first row and its length. Either of Cu and Used may be None."""
    start = b * 0
    if Cu is not None:
        start = tl.load(Cu + b)
    if Used is None:
        length = tl.load(Cu + b + 1) - start
    else:
        length = tl.load(Used + b)
    return start, length


@triton.jit(
    do_not_specialize=[
        "pages_stride",
        "capacity",
        "decoded",
        "tokens",
        "seqs",
        "heads",
        "group",
        "left",
        "right",
        "chunk",
    ]
)
def varlen_attention_kernel(
    Q,
    q_strides,
    K,
    k_strides,
    V,
    v_strides,
    Out,
    o_strides,
    Lse,  # [heads, tokens], or None
    CuQ,  # cu_seqlens_q
    UsedQ,  # seqused_q, or None
    CuK,
    UsedK,
    Pages,  # the page table, or None
    pages_stride,
    capacity,  # the most keys that the page table holds, or None to trust the lengths
    decoded,  # sequences of up to this many queries are left to the decode kernel; may be None
    tokens,
    seqs,
    heads,
    group,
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
    PAGE: tl.constexpr,  # the page size, or 0
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    LOADS: tl.constexpr,
    PEEL: tl.constexpr,
):
    """Compute attention within packed sequences. Each program does BLOCK_M queries of one sequence and head."""
    # A TMA descriptor spans all sequences, so a store through it would overwrite the start of the next one.
    STORES: tl.constexpr = "pointers" if LOADS == "tma" else LOADS
    KV_LOADS: tl.constexpr = ("paged_descriptors" if LOADS == "descriptors" else "paged") if PAGE else LOADS
    if decoded is None:
        b, h, row = locate_packed_tile(CuQ, seqs, heads, BLOCK_M, LAST_FIRST=True)
    else:
        b, h, row = _locate_tile_beside_decodes(CuQ, seqs, tokens, heads, BLOCK_M)
    q_start, sq = sequence_extent(CuQ, UsedQ, b)
    if decoded is not None:
        sq = tl.where(sq > decoded, sq, 0)
    if row < sq:
        k_start, sk = sequence_extent(CuK, UsedK, b)
        if capacity is not None:
            sk = tl.minimum(sk, capacity)
        q_view = matrix_view(Q, q_strides, 0, h, q_start, sq, D, BLOCK_M, BLOCK_D, LOADS)
        q = load_tile(q_view, row, 0, BLOCK_M, BLOCK_D, LOADS, MASK_ROWS=True)
        pages = 0
        if PAGE:
            pages, k_start = Pages + b.to(tl.int64) * pages_stride, 0
        k = cache_view(K, k_strides, pages, 0, h // group, k_start, sk, D, BLOCK_N, BLOCK_D, KV_LOADS, PAGE)
        v = cache_view(V, v_strides, pages, 0, h // group, k_start, sk, DV, BLOCK_N, BLOCK_DV, KV_LOADS, PAGE)
        i = row + tl.arange(0, BLOCK_M)
        positions = (i + sk - sq, row + sk - sq, tl.minimum(row + BLOCK_M, sq) - 1 + sk - sq)
        scoring = scoring_of(
            scale, Slopes, slope_strides, QDescale, KDescale, descale_strides, b, h, h // group, positions[0]
        )
        out, lse = attend_window(
            q,
            (k, v),
            positions,
            keys=sk,
            split=(0,),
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
            out, lse = add_sinks(out, lse, tl.load(Sinks + h))
        if VDescale is not None:
            out *= load_per_head(VDescale, descale_strides[2], b, h // group)

        store_tile(matrix_view(Out, o_strides, 0, h, q_start, sq, DV, BLOCK_M, BLOCK_DV, STORES), row, 0, out, STORES)
        if Lse is not None:
            tl.store(Lse + h.to(tl.int64) * tokens + q_start + i, lse, i < sq)


@triton.jit(do_not_specialize=["lse_token_stride", "lse_head_stride", "tokens", "seqs", "heads"])
def zero_unused_rows_kernel(
    Out,  # [tokens, heads, DV], contiguous
    Lse,  # may be None
    lse_token_stride,
    lse_head_stride,
    Cu,
    Used,
    tokens,
    seqs,
    heads,
    DV: tl.constexpr,
    BLOCK_DV: tl.constexpr,
    BLOCK_T: tl.constexpr,
):
    """Give each row that no sequence uses an output of zeros and a log-sum-exp of -inf."""
    row = tl.program_id(0) * BLOCK_T + tl.arange(0, BLOCK_T)
    if Used is None:
        end = tl.load(Cu + seqs)
    else:
        b = sequence_of_row(Cu, seqs, row)
        end = tl.load(Cu + b) + tl.load(Used + b)
    unused = ((row < tl.load(Cu)) | (row >= end)) & (row < tokens)
    if tl.max(unused.to(tl.int32)) > 0:
        t, c = row.to(tl.int64), tl.arange(0, BLOCK_DV)[None, :]
        for h in range(heads):
            tl.store(Out + ((t * heads + h) * DV)[:, None] + c, 0.0, unused[:, None] & (c < DV))
            if Lse is not None:
                tl.store(Lse + t * lse_token_stride + tl.cast(h, tl.int64) * lse_head_stride, float("-inf"), unused)
