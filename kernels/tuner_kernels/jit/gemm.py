"""Matrix product with a fused epilogue."""

import triton
import triton.language as tl

from tuner_kernels.jit.epilogue import activate, add_bias, halves
from tuner_kernels.jit.math import dot, grouped
from tuner_kernels.jit.tiles import load, matrix, store


@triton.jit
def _operand(X, strides, b, rows, cols, R: tl.constexpr, C: tl.constexpr, T: tl.constexpr, LOADS: tl.constexpr):
    """A rows x cols operand, which with T is stored as its transpose."""
    if T:
        view = matrix(X, strides, b, 0, 0, cols, rows, C, R, LOADS)
    else:
        view = matrix(X, strides, b, 0, 0, rows, cols, R, C, LOADS)
    return view


@triton.jit
def _tile(view, row, col, R: tl.constexpr, C: tl.constexpr, T: tl.constexpr, LOADS: tl.constexpr):
    if T:
        tile = tl.trans(load(view, col, row, C, R, LOADS, True))
    else:
        tile = load(view, row, col, R, C, LOADS, True)
    return tile


@triton.jit
def _place(index, M, N, GROUP_M, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr):
    """The batch, first row and first column of an output tile."""
    rows, cols = tl.cdiv(M, BLOCK_M), tl.cdiv(N, BLOCK_N)
    i, j = grouped(index % (rows * cols), rows, cols, GROUP_M)
    return index // (rows * cols), i * BLOCK_M, j * BLOCK_N


@triton.jit(do_not_specialize=["batch", "GROUP_M"])
def gemm_kernel(
    A, a_strides, B, b_strides, C, c_strides, Bias, batch, M, N, K, GROUP_M,
    A_T: tl.constexpr, B_T: tl.constexpr, ACT: tl.constexpr, PRECISION: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
    LOADS: tl.constexpr, SUBTILE: tl.constexpr, FLATTEN: tl.constexpr,
):  # fmt: skip
    tiles = batch * tl.cdiv(M, BLOCK_M) * tl.cdiv(N, BLOCK_N)
    if FLATTEN:
        end, stride = tiles, tl.num_programs(0)
    else:
        end, stride = tl.program_id(0) + 1, 1
    # The epilogue counts tiles apart from the loads, so that the next tile's loads can start beneath it.
    finished = tl.program_id(0) - stride
    for index in tl.range(tl.program_id(0), end, stride, flatten=FLATTEN):
        b, row, col = _place(index, M, N, GROUP_M, BLOCK_M, BLOCK_N)
        a_view = _operand(A, a_strides, b, M, K, BLOCK_M, BLOCK_K, A_T, LOADS)
        b_view = _operand(B, b_strides, b, K, N, BLOCK_K, BLOCK_N, B_T, LOADS)
        acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        for step in range(tl.cdiv(K, BLOCK_K)):
            x = _tile(a_view, row, step * BLOCK_K, BLOCK_M, BLOCK_K, A_T, LOADS)
            w = _tile(b_view, step * BLOCK_K, col, BLOCK_K, BLOCK_N, B_T, LOADS)
            acc = dot(x, w, acc, PRECISION)

        finished += stride
        b, row, col = _place(finished, M, N, GROUP_M, BLOCK_M, BLOCK_N)
        c_view = matrix(C, c_strides, b, 0, 0, M, N, BLOCK_M, BLOCK_N // SUBTILE, LOADS)
        if SUBTILE == 2:
            parts = halves(acc)
        else:
            parts = (acc,)
        for part in tl.static_range(SUBTILE):
            at = col + part * (BLOCK_N // SUBTILE)
            store(c_view, row, at, activate(add_bias(parts[part], Bias, at, N), ACT), LOADS)
