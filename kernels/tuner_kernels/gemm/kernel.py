"""Matrix product with a fused epilogue."""

import triton
import triton.language as tl

from tuner_kernels.jit.epilogue import fetch_vectors, finish, halves, strips
from tuner_kernels.jit.math import dot, grouped
from tuner_kernels.jit.ptx import let_next_kernel_start, wait_for_last_kernel
from tuner_kernels.jit.tiles import load, matrix, store


@triton.jit
def _operand(X, strides, b, h, rows, cols, R: tl.constexpr, C: tl.constexpr, T: tl.constexpr, LOADS: tl.constexpr):
    """A rows x cols operand, which with T is stored as its transpose."""
    if T:
        view = matrix(X, strides, b, h, 0, cols, rows, C, R, LOADS)
    else:
        view = matrix(X, strides, b, h, 0, rows, cols, R, C, LOADS)
    return view


@triton.jit
def _tile(view, row, col, R: tl.constexpr, C: tl.constexpr, T: tl.constexpr, LOADS: tl.constexpr):
    if T:
        tile = tl.trans(load(view, col, row, C, R, LOADS, True))
    else:
        tile = load(view, row, col, R, C, LOADS, True)
    return tile


@triton.jit
def _place(
    index, batch, splits, M, N, GROUP_M,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, LOADS: tl.constexpr, WIDE: tl.constexpr,
):  # fmt: skip
    """The batch, part of the sum, first row and first column of an output tile."""
    # The first load waits for these divisions, and unsigned ones are the quicker.
    rows, cols = tl.cast(tl.cdiv(M, BLOCK_M), tl.uint32), tl.cast(tl.cdiv(N, BLOCK_N), tl.uint32)
    index, b, split = tl.cast(index, tl.uint32), 0, 0
    if batch is not None or splits is not None:
        b, index = (index // (rows * cols)).to(tl.int32), index % (rows * cols)
    if splits is not None:
        b, split = b // splits, b % splits
    i, j = grouped(index, rows, cols, tl.minimum(tl.cast(GROUP_M, tl.uint32), rows))
    INDEX: tl.constexpr = tl.int64 if WIDE else tl.int32
    row, col = i.to(INDEX) * BLOCK_M, j.to(INDEX) * BLOCK_N
    if LOADS == "tma":
        # Rows past the edge are slow to load, so the last tile overlaps its neighbour. Both store the same bits.
        row, col = tl.maximum(tl.minimum(row, M - BLOCK_M), 0), tl.maximum(tl.minimum(col, N - BLOCK_N), 0)
    return b, split, row, col


@triton.jit(do_not_specialize=["batch", "splits", "M", "GROUP_M"])
def gemm_kernel(
    A, a_strides, B, b_strides, C, c_strides, ScaleA, sa_strides, ScaleB, sb_strides, Bias, Residual, r_strides,
    batch, splits, M, N, K, GROUP_M,
    A_T: tl.constexpr, B_T: tl.constexpr, PRE: tl.constexpr, ACT: tl.constexpr, APPROX: tl.constexpr,
    SUM: tl.constexpr, PRECISION: tl.constexpr, WIDE: tl.constexpr, M_STEP: tl.constexpr, SM: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
    LOADS: tl.constexpr, SUBTILE: tl.constexpr, FLATTEN: tl.constexpr, STACKED: tl.constexpr, BANDS: tl.constexpr,
):  # fmt: skip
    """For swiglu B has two heads, gate and up. With `splits`, C has one head for each part of the sum.

    With STACKED, B's descriptor reads both heads as one tile. With two BANDS, the upper and lower halves of a tile
    are products of their own. M is a multiple of M_STEP.
    """
    PAIRED: tl.constexpr = ACT == "swiglu" and not STACKED
    ROWS: tl.constexpr = BLOCK_M // BANDS
    if WIDE:
        M, N, K = tl.cast(M, tl.int64), tl.cast(N, tl.int64), tl.cast(K, tl.int64)
    M = M // M_STEP * M_STEP
    tiles, steps = tl.cdiv(M, BLOCK_M) * tl.cdiv(N, BLOCK_N), tl.cdiv(K, BLOCK_K)
    if batch is not None:
        tiles *= batch
    if splits is not None:
        tiles, steps = tiles * splits, tl.cdiv(steps, splits)
        let_next_kernel_start(SM)
    # A path for an empty sum would get an epilogue of its own, and make ptxas serialise the products.
    steps = tl.maximum(steps, 1)
    tl.assume(steps > 0)
    if FLATTEN:
        own, first, end, stride = 0, tl.program_id(0), tiles, tl.num_programs(0)
    else:
        # Constant bounds dissolve the loop, and the output can then be staged in the loads' shared memory.
        own, first, end, stride = tl.program_id(0), 0, 1, 1
    for index in tl.range(first, end, stride, flatten=FLATTEN):
        b, split, row, col = _place(own + index, batch, splits, M, N, GROUP_M, BLOCK_M, BLOCK_N, LOADS, WIDE)
        fetch_vectors(b, row, col, M, N, ScaleA, sa_strides, ScaleB, sb_strides, Bias, BLOCK_M, BLOCK_N, ACT, SM)
        a_view = _operand(A, a_strides, b, 0, M, K, ROWS, BLOCK_K, A_T, LOADS)
        b_view = _operand(B, b_strides, b, 0, K, N, BLOCK_K, BLOCK_N, B_T, LOADS)
        if PAIRED:
            up_view = _operand(B, b_strides, b, 1, K, N, BLOCK_K, BLOCK_N, B_T, LOADS)
        acc = tl.zeros((ROWS, 2 * BLOCK_N if STACKED else BLOCK_N), SUM)
        # The up projection's sum, or the lower band's.
        second = tl.zeros(acc.shape, SUM)
        for step in range(steps):
            at = (split * steps + step) * BLOCK_K
            x = _tile(a_view, row, at, ROWS, BLOCK_K, A_T, LOADS)
            if BANDS == 2:
                x_lower = _tile(a_view, row + ROWS, at, ROWS, BLOCK_K, A_T, LOADS)
            if STACKED:
                w = tl.trans(B.load([b, 0, col, at]).reshape(2 * BLOCK_N, BLOCK_K))
            else:
                w = _tile(b_view, at, col, BLOCK_K, BLOCK_N, B_T, LOADS)
            if PAIRED:
                w_up = _tile(up_view, at, col, BLOCK_K, BLOCK_N, B_T, LOADS)
            if PRE == "exp":
                # Past K this makes ones, which meet B's zeros.
                x = tl.exp(x.to(tl.float32)).to(x.dtype)
            acc = dot(x, w, acc, PRECISION)
            if BANDS == 2:
                second = dot(x_lower, w, second, PRECISION)
            if PAIRED:
                second = dot(x, w_up, second, PRECISION)

        c_view = matrix(C, c_strides, b, split, 0, M, N, ROWS, BLOCK_N // SUBTILE, LOADS)
        for band in tl.static_range(BANDS):
            sums = (second if band else acc), second
            if STACKED:
                sums = halves(sums[0])
            parts, ups = strips(sums[0], SUBTILE), strips(sums[1], SUBTILE)
            for part in tl.static_range(SUBTILE):
                top, left = row + band * ROWS, col + part * (BLOCK_N // SUBTILE)
                tile = finish(
                    parts[part], ups[part], b, top, left, M, N,
                    ScaleA, sa_strides, ScaleB, sb_strides, Bias, Residual, r_strides, ACT, APPROX, LOADS,
                )  # fmt: skip
                store(c_view, top, left, tile, LOADS)


@triton.jit(do_not_specialize=["splits", "M"])
def join_kernel(
    Parts, p_strides, C, c_strides, ScaleA, sa_strides, ScaleB, sb_strides, Bias, Residual, r_strides, splits, M, N,
    ACT: tl.constexpr, SUM: tl.constexpr, WIDE: tl.constexpr, SM: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr,
):  # fmt: skip
    """Adds up a split sum, always in the same order, and finishes it. For swiglu the parts are 2N wide."""
    if WIDE:
        M, N = tl.cast(M, tl.int64), tl.cast(N, tl.int64)
    rows, cols = tl.cdiv(M, ROWS), tl.cdiv(N, COLS)
    b, cell = tl.program_id(0) // (rows * cols), tl.program_id(0) % (rows * cols)
    row, col = cell // cols * ROWS, cell % cols * COLS
    acc = tl.zeros((ROWS, COLS), SUM)
    up = tl.zeros((ROWS, COLS), SUM)
    fetch_vectors(b, row, col, M, N, ScaleA, sa_strides, ScaleB, sb_strides, Bias, ROWS, COLS, ACT, SM)
    wait_for_last_kernel(SM)
    for split in range(splits):
        view = matrix(Parts, p_strides, b, split, 0, M, N, ROWS, COLS, "pointers")
        acc += load(view, row, col, ROWS, COLS, "pointers", True)
        if ACT == "swiglu":
            view = matrix(Parts + N, p_strides, b, split, 0, M, N, ROWS, COLS, "pointers")
            up += load(view, row, col, ROWS, COLS, "pointers", True)
    tile = finish(
        acc, up, b, row, col, M, N, ScaleA, sa_strides, ScaleB, sb_strides, Bias, Residual, r_strides,
        ACT, False, "pointers",
    )  # fmt: skip
    store(matrix(C, c_strides, b, 0, 0, M, N, ROWS, COLS, "pointers"), row, col, tile, "pointers")
