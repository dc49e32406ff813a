"""Block-sparse causal attention over a KV cache.

A block row's listed blocks, laid end to end, are a short sequence whose last block holds the diagonal. So this is
causal attention over that sequence.
"""

import triton
import triton.language as tl

from tuner_kernels.jit.band import attend
from tuner_kernels.jit.combine import store_rows
from tuner_kernels.jit.tiles import load, matrix


@triton.jit
def _listed(Offsets, Columns, r):
    """Block row r's blocks on or below the diagonal: where they start, their count, and whether the last is r."""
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
        "listed",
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
    Q, q_strides, K, k_strides, V, v_strides, Out, Lse, Lengths, Offsets, Columns, layouts, blocks, listed, capacity,
    batch, sq, heads, group, tiles, splits, left, right, chunk, scale, softcap,
    D: tl.constexpr, BLOCK_D: tl.constexpr, Z: tl.constexpr, PROMPT: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, LOADS: tl.constexpr, PEEL: tl.constexpr,
):  # fmt: skip
    # The heads that share keys run together, from their longest tiles down.
    index = tl.program_id(0)
    member, index = index % group, index // group
    split, index = index % splits, index // splits
    tile, index = tiles - 1 - index % tiles, index // tiles
    kv_head, b = index % (heads // group), index // (heads // group)
    h = kv_head * group + member

    length = tl.load(Lengths + b)
    past = length * 0 if PROMPT else length - sq
    length = tl.minimum(length, tl.minimum(capacity, blocks * Z))
    # Tiles are cut at multiples of BLOCK_M in position, so that none straddles two block rows.
    row = tile * BLOCK_M - (past & (BLOCK_M - 1))
    row, end = tl.maximum(row, 0), tl.minimum(row + BLOCK_M, sq)
    if row < end:
        p, p_end = past + row, tl.minimum(past + end, length)
        real = (p >= 0) & (p < p_end)
        r = tl.where(real, p // Z, 0)
        layout = (h % layouts).to(tl.int64)
        columns, count, has_diagonal = _listed(Offsets + layout * (blocks + 1), Columns + layout * listed, r)
        shift = tl.where(has_diagonal, count - 1 - r, count - r) * Z
        keys = tl.where(real, tl.minimum(count * Z, length + shift), 0)

        q = load(matrix(Q, q_strides, b, h, 0, sq, D, BLOCK_M, BLOCK_D, LOADS), row, 0, BLOCK_M, BLOCK_D, LOADS, True)
        k = matrix(K, k_strides, b, kv_head, 0, length, D, BLOCK_N, BLOCK_D, LOADS)
        v = matrix(V, v_strides, b, kv_head, 0, length, D, BLOCK_N, BLOCK_D, LOADS)
        i = tl.arange(0, BLOCK_M)
        out, lse = attend(
            q, (k, v, columns), (p + shift + i, p + shift, p_end - 1 + shift), keys, (split, splits),
            left, right, chunk, scale, softcap, BLOCK_N, Z, BLOCK_D, LOADS, PEEL, LOADS == "tma",
        )  # fmt: skip
        padding = p + i >= p_end
        out, lse = tl.where(padding[:, None], 0.0, out), tl.where(padding, float("-inf"), lse)
        store_rows(Out, Lse, out, lse, split, b, h, row + i, row + i < end, (batch, sq, heads), D)
