"""Kernels that append new tokens to a KV cache, and apply rotary embedding."""

import triton
import triton.language as tl

from tuner_kernels.attention.kernels.core import load_per_head
from tuner_kernels.attention.kernels.prefill import locate_packed_tile
from tuner_kernels.common.math import FP8_MAX, to_fp8
from tuner_kernels.common.tiles import load_tile, matrix_view


@triton.jit
def _apply_rotary(x, view, row, positions, valid, Cos, Sin, ROTARY_DIM: tl.constexpr, INTERLEAVED: tl.constexpr):
    """Rotate the first ROTARY_DIM channels of the valid rows of x, which is the tile at `row` of a pointer view."""
    c = tl.arange(0, x.shape[1])[None, :]
    if INTERLEAVED:
        first_of_pair, partner, pair = c % 2 == 0, c ^ 1, c // 2
    else:
        first_of_pair, partner, pair = c < ROTARY_DIM // 2, (c + ROTARY_DIM // 2) % ROTARY_DIM, c % (ROTARY_DIM // 2)
    mask = valid[:, None] & (c < ROTARY_DIM)
    r = (row + tl.arange(0, x.shape[0])).to(tl.int64)[:, None]
    base, pitch = view[0], view[1]
    other = tl.load(base + r * pitch + partner, mask, 0.0).to(tl.float32)
    angle = positions.to(tl.int64)[:, None] * (ROTARY_DIM // 2) + pair
    cos, sin = tl.load(Cos + angle, mask, 1.0).to(tl.float32), tl.load(Sin + angle, mask, 0.0).to(tl.float32)
    return (x.to(tl.float32) * cos + tl.where(first_of_pair, -other, other) * sin).to(x.dtype)


@triton.jit
def _scatter_rows(X, strides, index, h, x, valid, D: tl.constexpr):
    """Store each valid row of x in head h of X. `index` has each row's (batch or page, slot)."""
    c = tl.arange(0, x.shape[1])[None, :]
    rows = X + index[0].to(tl.int64) * strides[0] + h.to(tl.int64) * strides[1] + index[1].to(tl.int64) * strides[2]
    tl.store(rows[:, None] + c, x, valid[:, None] & (c < D))


@triton.jit
def _locate_tile(Cu, seqs, tokens, heads, BLOCK_T: tl.constexpr):
    """Return this program's sequence, head and first token, and the sequence's (batch, first row, length)."""
    if Cu is None:
        tiles = tl.cdiv(tokens, BLOCK_T)
        index = tl.program_id(0)
        b, h, row = index // (heads * tiles), index % heads, index // heads % tiles * BLOCK_T
        extent = (b, b * 0, tokens)
    else:
        b, h, row = locate_packed_tile(Cu, seqs, heads, BLOCK_T, LAST_FIRST=False)
        start = tl.load(Cu + b)
        extent = (b * 0, start, tl.load(Cu + b + 1) - start)
        # A program with no tile gets a row and a head that are safe to compute addresses from.
        h, row = tl.where(row < extent[2], h, 0), tl.minimum(row, extent[2])
    return b, h, row, extent


@triton.jit
def _quantize(x, Descale, strides, INDEX: tl.constexpr, b, h, SM: tl.constexpr):
    """Return x / Descale[b, h] as e4m3, saturated. Descale may be None, and its strides are strides[INDEX]."""
    x = x.to(tl.float32)
    if Descale is not None:
        x /= load_per_head(Descale, strides[INDEX], b, h)
    return to_fp8(tl.where(tl.abs(x) > FP8_MAX, tl.where(x < 0, -FP8_MAX, FP8_MAX), x), SM)


@triton.jit
def _first_position(Starts, b, offset):
    """Return Starts[b] + offset, or just the offset if Starts is None."""
    if Starts is not None:
        offset += tl.load(Starts + b)
    return offset


@triton.jit(
    do_not_specialize=[
        "offset",
        "rotary_offset",
        "rotary_length",
        "pages_stride",
        "capacity",
        "seqs",
        "tokens",
        "heads",
    ]
)
def append_kernel(
    K,
    k_strides,
    V,
    v_strides,
    KCache,
    kc_strides,
    VCache,
    vc_strides,
    Starts,  # token t of sequence b goes to slot Starts[b] + offset + t
    offset,
    Ends,  # tokens from slot Ends[b] on are dropped; may be None
    Rows,  # cache_batch_idx, or None
    Pages,
    pages_stride,
    capacity,
    Cos,
    Sin,
    RotaryStarts,  # key t of sequence b is rotated to position RotaryStarts[b] + rotary_offset + t
    rotary_offset,
    rotary_length,  # the rows of Cos and Sin
    KDescale,  # [batch, heads] for an fp8 cache, or None
    VDescale,
    descale_strides,
    Cu,  # cu_seqlens_k_new if K and V hold packed sequences, or None
    seqs,
    tokens,
    heads,
    D: tl.constexpr,
    DV: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_DV: tl.constexpr,
    PAGE: tl.constexpr,
    ROTARY_DIM: tl.constexpr,  # 0 without rotary embedding
    INTERLEAVED: tl.constexpr,
    BLOCK_T: tl.constexpr,
    SM: tl.constexpr,
):
    """Write new keys, rotated if asked, and new values into the cache. Tokens outside the cache are dropped."""
    b, h, row, extent = _locate_tile(Cu, seqs, tokens, heads, BLOCK_T)
    batch, first, tokens = extent
    t = row + tl.arange(0, BLOCK_T)
    slot = _first_position(Starts, b, offset) + t
    valid = (t < tokens) & (slot >= 0) & (slot < capacity)
    if Ends is not None:
        valid &= slot < tl.load(Ends + b)
    # The index along the cache's first axis: a row, or a page.
    outer = b + t * 0
    if Rows is not None:
        outer = tl.load(Rows + b) + t * 0
    if PAGE:
        outer, slot = tl.load(Pages + outer.to(tl.int64) * pages_stride + slot // PAGE, valid, 0), slot % PAGE

    k_view = matrix_view(K, k_strides, batch, h, first, tokens, D, BLOCK_T, BLOCK_D, "pointers")
    k = load_tile(k_view, row, 0, BLOCK_T, BLOCK_D, "pointers", MASK_ROWS=True)
    if ROTARY_DIM:
        positions = _first_position(RotaryStarts, b, rotary_offset) + t
        in_table = valid & (positions >= 0) & (positions < rotary_length)
        k = _apply_rotary(k, k_view, row, positions, in_table, Cos, Sin, ROTARY_DIM, INTERLEAVED)
    if k.dtype != KCache.dtype.element_ty:
        k = _quantize(k, KDescale, descale_strides, 1, b, h, SM)
    _scatter_rows(KCache, kc_strides, (outer, slot), h, k, valid, D)
    v_view = matrix_view(V, v_strides, batch, h, first, tokens, DV, BLOCK_T, BLOCK_DV, "pointers")
    v = load_tile(v_view, row, 0, BLOCK_T, BLOCK_DV, "pointers", MASK_ROWS=True)
    if v.dtype != VCache.dtype.element_ty:
        v = _quantize(v, VDescale, descale_strides, 2, b, h, SM)
    _scatter_rows(VCache, vc_strides, (outer, slot), h, v, valid, DV)


@triton.jit(do_not_specialize=["offset", "rotary_length", "step", "seqs", "tokens", "heads"])
def rotate_kernel(
    X,
    x_strides,
    Out,
    o_strides,
    Cos,
    Sin,
    Starts,
    offset,
    rotary_length,
    step,
    Cu,  # cu_seqlens_q if X holds packed sequences, or None
    seqs,
    tokens,
    heads,
    D: tl.constexpr,
    BLOCK_D: tl.constexpr,
    ROTARY_DIM: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    BLOCK_T: tl.constexpr,
):
    """Copy X to Out, with token t of sequence b rotated to position Starts[b] + offset + step * t."""
    b, h, row, extent = _locate_tile(Cu, seqs, tokens, heads, BLOCK_T)
    batch, first, tokens = extent
    t = row + tl.arange(0, BLOCK_T)
    view = matrix_view(X, x_strides, batch, h, first, tokens, D, BLOCK_T, BLOCK_D, "pointers")
    positions = _first_position(Starts, b, offset) + step * t
    in_table = (t < tokens) & (positions >= 0) & (positions < rotary_length)
    x = load_tile(view, row, 0, BLOCK_T, BLOCK_D, "pointers", MASK_ROWS=True)
    x = _apply_rotary(x, view, row, positions, in_table, Cos, Sin, ROTARY_DIM, INTERLEAVED)
    _scatter_rows(Out, o_strides, (batch + t * 0, first + t), h, x, t < tokens, D)
