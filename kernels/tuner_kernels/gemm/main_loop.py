"""Device code for a GEMM's loop over K, which the dense and the grouped kernel share."""

import triton
import triton.language as tl

from tuner_kernels.common.math import dot
from tuner_kernels.common.tiles import load_tile, matrix_view

# A block scale covers 1 x 128 elements of A, or 128 x 128 of B.
SCALE_BLOCK = tl.constexpr(128)


@triton.jit
def operand_view(X, strides, b, h, rows, cols, R: tl.constexpr, C: tl.constexpr, T: tl.constexpr, LOADS: tl.constexpr):
    """Return a view of a rows x cols operand. With T, the operand is stored transposed."""
    if T:
        view = matrix_view(X, strides, b, h, 0, cols, rows, C, R, LOADS)
    else:
        view = matrix_view(X, strides, b, h, 0, rows, cols, R, C, LOADS)
    return view


@triton.jit
def _load_operand(view, row, col, R: tl.constexpr, C: tl.constexpr, T: tl.constexpr, LOADS: tl.constexpr):
    """Load the R x C tile at (row, col) of an `operand_view`."""
    if T:
        tile = tl.trans(load_tile(view, col, row, C, R, LOADS, MASK_ROWS=True))
    else:
        tile = load_tile(view, row, col, R, C, LOADS, MASK_ROWS=True)
    return tile


@triton.jit
def block_scales_view(ScaleA, a_strides, ScaleB, b_strides, b, m, col, M, N, K, COLS: tl.constexpr):
    """Return pointers to a tile's block scales, for `main_loop`.

    `m` lists the tile's rows of A. With two subtiles along M, it lists the upper one's.

    The strides are between batches, between rows or blocks of columns, and between blocks along K. COLS is the tile's
    width, or 1 if every tile lies within one block.
    """
    b = tl.cast(b, tl.int64)
    ScaleA += b * a_strides[0]
    a = ScaleA + tl.minimum(m, M - 1).to(tl.int64) * a_strides[1]
    lower = ScaleA + tl.minimum(m + m.shape[0], M - 1).to(tl.int64) * a_strides[1]
    n = col
    if COLS > 1:
        n = tl.minimum(col + tl.arange(0, COLS), N - 1)[None, :]
    n, ScaleB = tl.cast(n, tl.int64), ScaleB + b * b_strides[0]
    gate, up = ScaleB + n // SCALE_BLOCK * b_strides[1], ScaleB + (N + n) // SCALE_BLOCK * b_strides[1]
    return a, lower, gate, up, a_strides[2], b_strides[2], K


@triton.jit
def _load_scales(view, k, M_SUBTILES: tl.constexpr, SEPARATE_UP: tl.constexpr):
    """Return A's scale times B's at column k, for each of the two accumulators. k may lie past the end."""
    a, lower, b, up, a_stride, b_stride, K = view
    block = tl.cast(tl.minimum(k, K - 1) // SCALE_BLOCK, tl.int64)
    a_scale, b_scale = tl.load(a + block * a_stride), tl.load(b + block * b_stride)
    second_a = tl.load(lower + block * a_stride) if M_SUBTILES == 2 else a_scale
    second_b = tl.load(up + block * b_stride) if SEPARATE_UP else b_scale
    return a_scale[:, None] * b_scale, second_a[:, None] * second_b


@triton.jit
def main_loop(
    a_view,
    b_view,
    b2_view,  # the up projection with SEPARATE_UP, or B in tiles of EXTRA_N columns. Otherwise it is not read
    scales,  # a `block_scales_view`, read only with BLOCK_SCALES
    row,
    col,
    split,
    steps,
    ROWS: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    A_T: tl.constexpr,
    B_T: tl.constexpr,
    A_LOADS: tl.constexpr,
    B_LOADS: tl.constexpr,
    PRE: tl.constexpr,
    ACC_DTYPE: tl.constexpr,
    PRECISION: tl.constexpr,
    SEPARATE_UP: tl.constexpr,
    STACKED: tl.constexpr,
    M_SUBTILES: tl.constexpr,
    BLOCK_SCALES: tl.constexpr,  # it excludes PRE and STACKED, and BLOCK_K must be at most SCALE_BLOCK
    SCALE_STAGES: tl.constexpr,  # num_stages with BLOCK_SCALES, or else None
    EXTRA_N: tl.constexpr = 0,
):
    """Multiply `steps` tiles along K, from step `split * steps` on, and return two accumulators.

    The second is that of the up projection with SEPARATE_UP, of the next ROWS rows with two M_SUBTILES, or of the next
    EXTRA_N columns. At most one of those applies.
    """
    acc = tl.zeros((ROWS, 2 * BLOCK_N if STACKED else BLOCK_N), ACC_DTYPE)
    acc2 = tl.zeros((ROWS, EXTRA_N if EXTRA_N else acc.shape[1]), ACC_DTYPE)
    # Triton pipelines a load that feeds no dot, such as a scale's, only if the loop has its own number of stages.
    for step in tl.range(steps, num_stages=SCALE_STAGES):
        k = (split * steps + step) * BLOCK_K
        x = _load_operand(a_view, row, k, ROWS, BLOCK_K, A_T, A_LOADS)
        if M_SUBTILES == 2:
            x_lower = _load_operand(a_view, row + ROWS, k, ROWS, BLOCK_K, A_T, A_LOADS)
        if STACKED:
            w = tl.trans(b_view[0].load([b_view[1], 0, col, k]).reshape(2 * BLOCK_N, BLOCK_K))
        else:
            w = _load_operand(b_view, k, col, BLOCK_K, BLOCK_N, B_T, B_LOADS)
        if SEPARATE_UP:
            w_up = _load_operand(b2_view, k, col, BLOCK_K, BLOCK_N, B_T, B_LOADS)
        if EXTRA_N:
            w_extra = _load_operand(b2_view, k, col + BLOCK_N, BLOCK_K, EXTRA_N, B_T, B_LOADS)
        if PRE == "exp":
            # The padding past K becomes ones, which are multiplied by B's padding of zeros.
            x = tl.exp(x.to(tl.float32)).to(x.dtype)
        if BLOCK_SCALES:
            scale, scale2 = _load_scales(scales, k, M_SUBTILES, SEPARATE_UP)
            acc += tl.dot(x, w) * scale
            if M_SUBTILES == 2:
                acc2 += tl.dot(x_lower, w) * scale2
            if SEPARATE_UP:
                acc2 += tl.dot(x, w_up) * scale2
        else:
            acc = dot(x, w, acc, PRECISION)
            if M_SUBTILES == 2:
                acc2 = dot(x_lower, w, acc2, PRECISION)
            if SEPARATE_UP:
                acc2 = dot(x, w_up, acc2, PRECISION)
            if EXTRA_N:
                acc2 = dot(x, w_extra, acc2, PRECISION)
    return acc, acc2
