"""Matrix product with a fused epilogue."""

import triton
import triton.language as tl

from tuner_kernels.jit.epilogue import finish, halves
from tuner_kernels.jit.math import dot, grouped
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
def _place(index, splits, M, N, GROUP_M, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr):
    """The batch, part of the sum, first row and first column of an output tile."""
    rows, cols = tl.cdiv(M, BLOCK_M), tl.cdiv(N, BLOCK_N)
    i, j = grouped(index % (rows * cols), rows, cols, GROUP_M)
    b, split = index // (rows * cols), 0
    if splits is not None:
        b, split = b // splits, b % splits
    return b, split, i * BLOCK_M, j * BLOCK_N


@triton.jit(do_not_specialize=["batch", "splits", "GROUP_M"])
def gemm_kernel(
    A, a_strides, B, b_strides, C, c_strides, ScaleA, sa_strides, ScaleB, sb_strides, Bias, Residual, r_strides,
    batch, splits, M, N, K, GROUP_M,
    A_T: tl.constexpr, B_T: tl.constexpr, PRE: tl.constexpr, ACT: tl.constexpr, APPROX: tl.constexpr,
    SUM: tl.constexpr, PRECISION: tl.constexpr, WIDE: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
    LOADS: tl.constexpr, SUBTILE: tl.constexpr, FLATTEN: tl.constexpr, STACKED: tl.constexpr,
):  # fmt: skip
    """For swiglu B has two heads, gate and up. With `splits`, C has one head for each part of the sum.

    With STACKED, B's descriptor reads both heads as one tile. ptxas serialises a loop with two products.
    """
    PAIRED: tl.constexpr = ACT == "swiglu" and not STACKED
    if WIDE:
        M, N, K = tl.cast(M, tl.int64), tl.cast(N, tl.int64), tl.cast(K, tl.int64)
    tiles, steps = batch * tl.cdiv(M, BLOCK_M) * tl.cdiv(N, BLOCK_N), tl.cdiv(K, BLOCK_K)
    if splits is not None:
        tiles, steps = tiles * splits, tl.cdiv(steps, splits)
    # Otherwise a second epilogue is compiled, for an empty sum.
    tl.assume(steps > 0)
    if FLATTEN:
        own, first, end, stride = 0, tl.program_id(0), tiles, tl.num_programs(0)
    else:
        # Constant bounds dissolve the loop, and the output can then be staged in the loads' shared memory.
        own, first, end, stride = tl.program_id(0), 0, 1, 1
    # The epilogue counts tiles apart from the loads, so that the next tile's loads can start beneath it.
    finished = tl.program_id(0) - stride
    for index in tl.range(first, end, stride, flatten=FLATTEN):
        b, split, row, col = _place(own + index, splits, M, N, GROUP_M, BLOCK_M, BLOCK_N)
        a_view = _operand(A, a_strides, b, 0, M, K, BLOCK_M, BLOCK_K, A_T, LOADS)
        b_view = _operand(B, b_strides, b, 0, K, N, BLOCK_K, BLOCK_N, B_T, LOADS)
        if PAIRED:
            up_view = _operand(B, b_strides, b, 1, K, N, BLOCK_K, BLOCK_N, B_T, LOADS)
        acc = tl.zeros((BLOCK_M, 2 * BLOCK_N if STACKED else BLOCK_N), SUM)
        up = tl.zeros((BLOCK_M, BLOCK_N), SUM)
        for step in range(steps):
            at = (split * steps + step) * BLOCK_K
            x = _tile(a_view, row, at, BLOCK_M, BLOCK_K, A_T, LOADS)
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
            if PAIRED:
                up = dot(x, w_up, up, PRECISION)
        if STACKED:
            acc, up = halves(acc)

        finished += stride
        b, split, row, col = _place(finished, splits, M, N, GROUP_M, BLOCK_M, BLOCK_N)
        c_view = matrix(C, c_strides, b, split, 0, M, N, BLOCK_M, BLOCK_N // SUBTILE, LOADS)
        if SUBTILE == 2:
            parts, ups = halves(acc), halves(up)
        else:
            parts, ups = (acc,), (up,)
        for part in tl.static_range(SUBTILE):
            left = col + part * (BLOCK_N // SUBTILE)
            tile = finish(
                parts[part], ups[part], b, row, left, M, N,
                ScaleA, sa_strides, ScaleB, sb_strides, Bias, Residual, r_strides, ACT, APPROX, LOADS,
            )  # fmt: skip
            store(c_view, row, left, tile, LOADS)


@triton.jit(do_not_specialize=["splits"])
def join_kernel(
    Parts, p_strides, C, c_strides, ScaleA, sa_strides, ScaleB, sb_strides, Bias, Residual, r_strides, splits, M, N,
    ACT: tl.constexpr, SUM: tl.constexpr, WIDE: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr,
):  # fmt: skip
    """Adds up a split sum, always in the same order, and finishes it. For swiglu the parts are 2N wide."""
    if WIDE:
        M, N = tl.cast(M, tl.int64), tl.cast(N, tl.int64)
    rows, cols = tl.cdiv(M, ROWS), tl.cdiv(N, COLS)
    b, cell = tl.program_id(0) // (rows * cols), tl.program_id(0) % (rows * cols)
    row, col = cell // cols * ROWS, cell % cols * COLS
    acc = tl.zeros((ROWS, COLS), SUM)
    up = tl.zeros((ROWS, COLS), SUM)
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
