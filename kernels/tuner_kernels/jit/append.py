"""Writes new tokens into a cache, or anywhere else, with rotary embedding on the way."""

import triton
import triton.language as tl

from tuner_kernels.jit.tiles import load, matrix


@triton.jit
def _rotated(x, view, row, positions, valid, Cos, Sin, R: tl.constexpr, INTERLEAVED: tl.constexpr):
    c = tl.arange(0, x.shape[1])[None, :]
    if INTERLEAVED:
        leading, partner, pair = c % 2 == 0, c ^ 1, c // 2
    else:
        leading, partner, pair = c < R // 2, (c + R // 2) % R, c % (R // 2)
    turned = valid[:, None] & (c < R)
    r = (row + tl.arange(0, x.shape[0])).to(tl.int64)[:, None]
    other = tl.load(view[0] + r * view[1] + partner, turned, 0.0).to(tl.float32)
    angle = positions.to(tl.int64)[:, None] * (R // 2) + pair
    cos, sin = tl.load(Cos + angle, turned, 1.0).to(tl.float32), tl.load(Sin + angle, turned, 0.0).to(tl.float32)
    return (x.to(tl.float32) * cos + tl.where(leading, -other, other) * sin).to(x.dtype)


@triton.jit
def _put(X, strides, place, h, x, valid, D: tl.constexpr):
    c = tl.arange(0, x.shape[1])[None, :]
    rows = X + place[0].to(tl.int64) * strides[0] + h.to(tl.int64) * strides[1] + place[1].to(tl.int64) * strides[2]
    tl.store(rows[:, None] + c, x, valid[:, None] & (c < D))


@triton.jit
def _tokens(tokens, heads, T: tl.constexpr):
    """This program's batch, head and first token."""
    tiles = tl.cdiv(tokens, T)
    index = tl.program_id(0)
    return index // (heads * tiles), index % heads, index // heads % tiles * T


@triton.jit
def _start(Starts, b, offset):
    if Starts is not None:
        offset += tl.load(Starts + b)
    return offset


@triton.jit(do_not_specialize=["offset", "angle_offset", "angles", "pages_stride", "capacity", "tokens", "heads"])
def append_kernel(
    K, k_strides, V, v_strides, KCache, kc_strides, VCache, vc_strides, Starts, offset, Ends, Rows, Pages, pages_stride,
    capacity, Cos, Sin, AngleStarts, angle_offset, angles, tokens, heads,
    D: tl.constexpr, DV: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_DV: tl.constexpr, PAGE: tl.constexpr,
    R: tl.constexpr, INTERLEAVED: tl.constexpr, T: tl.constexpr,
):  # fmt: skip
    """Token t goes to slot Starts + offset + t, unless that is outside the cache or not under Ends."""
    b, h, row = _tokens(tokens, heads, T)
    t = row + tl.arange(0, T)
    slot = _start(Starts, b, offset) + t
    valid = (t < tokens) & (slot >= 0) & (slot < capacity)
    if Ends is not None:
        valid &= slot < tl.load(Ends + b)
    outer = b + t * 0
    if Rows is not None:
        outer = tl.load(Rows + b) + t * 0
    if PAGE:
        outer, slot = tl.load(Pages + outer.to(tl.int64) * pages_stride + slot // PAGE, valid, 0), slot % PAGE

    view = matrix(K, k_strides, b, h, 0, tokens, D, T, BLOCK_D, "pointers")
    k = load(view, row, 0, T, BLOCK_D, "pointers", True)
    if R:
        positions = _start(AngleStarts, b, angle_offset) + t
        k = _rotated(k, view, row, positions, valid & (positions >= 0) & (positions < angles), Cos, Sin, R, INTERLEAVED)
    _put(KCache, kc_strides, (outer, slot), h, k, valid, D)
    v = load(matrix(V, v_strides, b, h, 0, tokens, DV, T, BLOCK_DV, "pointers"), row, 0, T, BLOCK_DV, "pointers", True)
    _put(VCache, vc_strides, (outer, slot), h, v, valid, DV)


@triton.jit(do_not_specialize=["offset", "angles", "step", "tokens", "heads"])
def rotate_kernel(
    X, x_strides, Out, o_strides, Cos, Sin, Starts, offset, angles, step, tokens, heads,
    D: tl.constexpr, BLOCK_D: tl.constexpr, R: tl.constexpr, INTERLEAVED: tl.constexpr, T: tl.constexpr,
):  # fmt: skip
    """Token t is turned to position Starts + offset + step * t."""
    b, h, row = _tokens(tokens, heads, T)
    t = row + tl.arange(0, T)
    view = matrix(X, x_strides, b, h, 0, tokens, D, T, BLOCK_D, "pointers")
    positions = _start(Starts, b, offset) + step * t
    turned = (t < tokens) & (positions >= 0) & (positions < angles)
    x = _rotated(
        load(view, row, 0, T, BLOCK_D, "pointers", True), view, row, positions, turned, Cos, Sin, R, INTERLEAVED
    )
    _put(Out, o_strides, (b + t * 0, t), h, x, t < tokens, D)
