"""Flash attention forward over sequences of one length."""

import triton
import triton.language as tl

from tuner_kernels.jit.band import attend
from tuner_kernels.jit.math import grouped
from tuner_kernels.jit.tiles import load, matrix, store


@triton.jit(do_not_specialize=["batch", "heads", "group", "sq", "sk", "together", "left", "right", "chunk"])
def dense_attention_kernel(
    Q, q_strides, K, k_strides, V, v_strides, Out, o_strides, Lse, batch, heads, group, sq, sk, together,
    left, right, chunk, scale, softcap,
    D: tl.constexpr, DV: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_DV: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, LOADS: tl.constexpr, PEEL: tl.constexpr,
):  # fmt: skip
    tiles = tl.cdiv(sq, BLOCK_M)
    bh, tile = grouped(tl.program_id(0), batch * heads, tiles, together)
    b, h = bh // heads, bh % heads
    # Under a causal mask the last tiles are the longest, so they start first.
    row = (tiles - 1 - tile) * BLOCK_M

    q = load(matrix(Q, q_strides, b, h, 0, sq, D, BLOCK_M, BLOCK_D, LOADS), row, 0, BLOCK_M, BLOCK_D, LOADS, True)
    k = matrix(K, k_strides, b, h // group, 0, sk, D, BLOCK_N, BLOCK_D, LOADS)
    v = matrix(V, v_strides, b, h // group, 0, sk, DV, BLOCK_N, BLOCK_DV, LOADS)
    i = row + tl.arange(0, BLOCK_M)
    rows = (i + sk - sq, row + sk - sq, tl.minimum(row + BLOCK_M, sq) - 1 + sk - sq)
    out, lse = attend(
        q, (k, v), rows, sk, (0,), left, right, chunk, scale, softcap, BLOCK_N, 0, BLOCK_DV, LOADS, PEEL, False
    )

    store(matrix(Out, o_strides, b, h, 0, sq, DV, BLOCK_M, BLOCK_DV, LOADS), row, 0, out, LOADS)
    if Lse is not None:
        tl.store(Lse + bh.to(tl.int64) * sq + i, lse, i < sq)
