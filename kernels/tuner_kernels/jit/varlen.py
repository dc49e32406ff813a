"""Flash attention forward over packed sequences of any lengths."""

import triton
import triton.language as tl

from tuner_kernels.jit.band import attend
from tuner_kernels.jit.packing import extent, place
from tuner_kernels.jit.tiles import cached, load, matrix, store


@triton.jit(do_not_specialize=["pages_stride", "tokens", "seqs", "heads", "group", "left", "right", "chunk"])
def varlen_attention_kernel(
    Q, q_strides, K, k_strides, V, v_strides, Out, o_strides, Lse,
    CuQ, UsedQ, CuK, UsedK, Pages, pages_stride, tokens, seqs, heads, group, left, right, chunk, scale, softcap,
    D: tl.constexpr, DV: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_DV: tl.constexpr, PAGE: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, LOADS: tl.constexpr, PEEL: tl.constexpr,
):  # fmt: skip
    # A host-made descriptor spans all sequences, so a store through it would run into the next one.
    STORES: tl.constexpr = "pointers" if LOADS == "tma" else LOADS
    KV_LOADS: tl.constexpr = ("paged_descriptors" if LOADS == "descriptors" else "paged") if PAGE else LOADS
    b, h, row = place(CuQ, seqs, heads, BLOCK_M, True)
    q_start, sq = extent(CuQ, UsedQ, b)
    if row < sq:
        k_start, sk = extent(CuK, UsedK, b)
        q = load(
            matrix(Q, q_strides, 0, h, q_start, sq, D, BLOCK_M, BLOCK_D, LOADS), row, 0, BLOCK_M, BLOCK_D, LOADS, True
        )
        pages = 0
        if PAGE:
            pages, k_start = Pages + b.to(tl.int64) * pages_stride, 0
        k = cached(K, k_strides, pages, 0, h // group, k_start, sk, D, BLOCK_N, BLOCK_D, KV_LOADS, PAGE)
        v = cached(V, v_strides, pages, 0, h // group, k_start, sk, DV, BLOCK_N, BLOCK_DV, KV_LOADS, PAGE)
        i = row + tl.arange(0, BLOCK_M)
        rows = (i + sk - sq, row + sk - sq, tl.minimum(row + BLOCK_M, sq) - 1 + sk - sq)
        out, lse = attend(
            q, (k, v), rows, sk, (0,), left, right, chunk, scale, softcap,
            BLOCK_N, 0, BLOCK_DV, KV_LOADS, PEEL, KV_LOADS == "tma",
        )  # fmt: skip

        store(matrix(Out, o_strides, 0, h, q_start, sq, DV, BLOCK_M, BLOCK_DV, STORES), row, 0, out, STORES)
        if Lse is not None:
            tl.store(Lse + h.to(tl.int64) * tokens + q_start + i, lse, i < sq)
