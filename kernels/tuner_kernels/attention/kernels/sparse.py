"""The kernel for block-sparse causal attention over a KV cache.

The blocks that a block row lists, laid end to end, form a short sequence whose last block holds the diagonal. The
kernel runs ordinary causal attention over that sequence.
"""

import triton
import triton.language as tl

from tuner_kernels.attention.kernels.core import attend_window
from tuner_kernels.attention.kernels.decode import store_split
from tuner_kernels.common.tiles import load_tile, matrix_view


@triton.jit
def _causal_blocks(Offsets, Columns, r):
    """Return a pointer to block row r's columns, how many are on or below the diagonal, and whether one is on it."""
    start, end = tl.load(Offsets + r), tl.load(Offsets + r + 1)
    last = tl.load(Columns + end - 1, end > start, -1)
    while last > r:
        end -= 1
        last = tl.load(Columns + end - 1, end > start, -1)
    return Columns + start, end - start, last == r


@triton.jit(
    do_not_specialize=[
        "layouts",
        "blocks",
        "max_nnz",
        "capacity",
        "batch",
        "sq",
        "heads",
        "group",
        "tiles",
        "splits",
        "right",
    ]
)
def sparse_attention_kernel(
    Q,
    q_strides,
    K,
    k_strides,
    V,
    v_strides,
    Out,  # [splits, batch, sq, heads, D]
    Lse,  # [splits, batch, heads, sq], or None
    Lengths,  # each sequence's tokens, the new ones included
    Offsets,  # CSR row offsets, [layouts, blocks + 1]
    Columns,  # CSR column indices, [layouts, max_nnz]
    layouts,
    blocks,
    max_nnz,
    capacity,
    batch,
    sq,
    heads,
    group,  # query heads for each KV head
    tiles,  # query tiles for each head
    splits,
    left,
    right,
    chunk,
    scale,
    softcap,
    D: tl.constexpr,
    BLOCK_D: tl.constexpr,
    SPARSE_BLOCK: tl.constexpr,
    PROMPT: tl.constexpr,  # the queries start at position 0, and are padded on the right
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    LOADS: tl.constexpr,
    PEEL: tl.constexpr,
):
    """Compute block-sparse causal attention. Each program does one head's query tile, and one split of its keys."""
    # The heads that share keys are adjacent, and the tiles with the most keys start first.
    index = tl.program_id(0)
    head_in_group, index = index % group, index // group
    split, index = index % splits, index // splits
    tile, index = tiles - 1 - index % tiles, index // tiles
    kv_head, b = index % (heads // group), index // (heads // group)
    h = kv_head * group + head_in_group

    length = tl.load(Lengths + b)
    past = length * 0 if PROMPT else length - sq
    length = tl.minimum(length, tl.minimum(capacity, blocks * SPARSE_BLOCK))
    # Tiles end at positions that are multiples of BLOCK_M, so that none straddles two block rows.
    row = tile * BLOCK_M - (past & (BLOCK_M - 1))
    row, end = tl.maximum(row, 0), tl.minimum(row + BLOCK_M, sq)
    if row < end:
        p, p_end = past + row, tl.minimum(past + end, length)
        has_tokens = (p >= 0) & (p < p_end)
        r = tl.where(has_tokens, p // SPARSE_BLOCK, 0)
        layout = (h % layouts).to(tl.int64)
        columns, count, has_diagonal = _causal_blocks(Offsets + layout * (blocks + 1), Columns + layout * max_nnz, r)
        # From a position in the real sequence to its position among the listed blocks.
        shift = tl.where(has_diagonal, count - 1 - r, count - r) * SPARSE_BLOCK
        keys = tl.where(has_tokens, tl.minimum(count * SPARSE_BLOCK, length + shift), 0)

        q_view = matrix_view(Q, q_strides, b, h, 0, sq, D, BLOCK_M, BLOCK_D, LOADS)
        q = load_tile(q_view, row, 0, BLOCK_M, BLOCK_D, LOADS, MASK_ROWS=True)
        k = matrix_view(K, k_strides, b, kv_head, 0, length, D, BLOCK_N, BLOCK_D, LOADS)
        v = matrix_view(V, v_strides, b, kv_head, 0, length, D, BLOCK_N, BLOCK_D, LOADS)
        i = tl.arange(0, BLOCK_M)
        positions = (p + shift + i, p + shift, p_end - 1 + shift)
        out, lse = attend_window(
            q,
            (k, v, columns),
            positions,
            keys=keys,
            split=(split, splits),
            left=left,
            right=right,
            chunk=chunk,
            scoring=(scale,),
            softcap=softcap,
            BLOCK_N=BLOCK_N,
            SPARSE_BLOCK=SPARSE_BLOCK,
            BLOCK_DV=BLOCK_D,
            LOADS=LOADS,
            PEEL=PEEL,
            READS_PAST_END=LOADS == "tma",
        )
        padding = p + i >= p_end
        out, lse = tl.where(padding[:, None], 0.0, out), tl.where(padding, float("-inf"), lse)
        store_split(Out, Lse, out, lse, split, b, h, row + i, row + i < end, (batch, sq, heads), D)
