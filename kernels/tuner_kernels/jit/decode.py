"""Attention of a few new queries over a KV cache."""

import triton
import triton.language as tl

from tuner_kernels.jit.band import attend
from tuner_kernels.jit.combine import store_rows
from tuner_kernels.jit.ptx import let_next_kernel_start
from tuner_kernels.jit.tiles import cached, load, matrix


@triton.jit(
    do_not_specialize=[
        "pages_stride", "added", "capacity", "batch", "sq", "heads", "group", "packed", "splits",
        "left", "right", "chunk",
    ]
)  # fmt: skip
def decode_attention_kernel(
    Q, q_strides, K, k_strides, V, v_strides, Out, Lse, Lengths, Rows, Leftpad, Pages, pages_stride, added, capacity,
    batch, sq, heads, group, packed, splits, left, right, chunk, scale, softcap,
    D: tl.constexpr, DV: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_DV: tl.constexpr, PAGE: tl.constexpr,
    SM: tl.constexpr, Q_ROW_AXIS: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, LOADS: tl.constexpr, PEEL: tl.constexpr,
):  # fmt: skip
    """A tile's row r is token r // packed of one of `packed` heads that share keys. Lengths + added keys are valid.

    With Q_ROW_AXIS, a tile's rows all lie along that axis of `q_strides`, so a descriptor can load them.
    """
    let_next_kernel_start(SM)
    KV_LOADS: tl.constexpr = ("paged_descriptors" if LOADS == "descriptors" else "paged") if PAGE else LOADS
    tiles, teams = tl.cdiv(sq * packed, BLOCK_M), heads // packed
    # Heads are the fastest axis, because their keys lie side by side in memory.
    index = tl.program_id(0)
    head, index = index % teams * packed, index // teams
    row, index = index % tiles * BLOCK_M, index // tiles
    split, b = index % splits, index // splits

    keys, first, slot = added, 0, b
    if Lengths is not None:
        keys += tl.load(Lengths + b)
    keys = tl.minimum(keys, capacity)
    if Leftpad is not None:
        first = tl.load(Leftpad + b)
        keys = tl.maximum(keys - first, 0)
    if Rows is not None:
        slot = tl.load(Rows + b)
    pages = 0
    if PAGE:
        pages = Pages + slot.to(tl.int64) * pages_stride
    k = cached(K, k_strides, pages, slot, head // group, first, keys, D, BLOCK_N, BLOCK_D, KV_LOADS, PAGE)
    v = cached(V, v_strides, pages, slot, head // group, first, keys, DV, BLOCK_N, BLOCK_DV, KV_LOADS, PAGE)

    r, c = row + tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_D)[None, :]
    token, h = r // packed, head + r % packed
    if Q_ROW_AXIS:
        # Intel's compiler keeps gathered queries in shared memory, and reads them again for each key tile.
        strides = (q_strides[0], q_strides[1], q_strides[Q_ROW_AXIS])
        view = matrix(Q, strides, b, head, 0, sq * packed, D, BLOCK_M, BLOCK_D, LOADS)
        q = load(view, row, 0, BLOCK_M, BLOCK_D, LOADS, True)
    else:
        starts = b.to(tl.int64) * q_strides[0] + h.to(tl.int64) * q_strides[1] + token.to(tl.int64) * q_strides[2]
        q = tl.load(Q + starts[:, None] + c, (token < sq)[:, None] & (c < D), 0.0)
    shift = keys - sq
    rows = (token + shift, row // packed + shift, tl.minimum((row + BLOCK_M - 1) // packed, sq - 1) + shift)
    out, lse = attend(
        q, (k, v), rows, keys, (split, splits), left, right, chunk, scale, softcap,
        BLOCK_N, 0, BLOCK_DV, KV_LOADS, PEEL, KV_LOADS == "tma",
    )  # fmt: skip
    store_rows(Out, Lse, out, lse, split, b, h, token, token < sq, (batch, sq, heads), DV)
