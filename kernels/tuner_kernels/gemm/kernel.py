"""The GEMM's Triton kernels: the matrix product with its fused epilogue, and the split-K reduction."""

import triton
import triton.language as tl

from tuner_kernels.common.math import gdc_launch_dependents, gdc_wait, grouped_order
from tuner_kernels.common.tiles import load_tile, matrix_view, store_tile
from tuner_kernels.gemm.epilogue import epilogue, halves, prefetch_vectors, subtiles
from tuner_kernels.gemm.main_loop import block_scales_view, main_loop, operand_view


@triton.jit
def _locate_tile(
    index,
    batch,
    splits,
    M,
    N,
    GROUP_M,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    LOADS: tl.constexpr,
    INT64_INDEX: tl.constexpr,
):
    """Return the batch, split-K index, first row and first column of the output tile with this index."""
    # The first load waits for these divisions, and unsigned ones are faster.
    rows, cols = tl.cast(tl.cdiv(M, BLOCK_M), tl.uint32), tl.cast(tl.cdiv(N, BLOCK_N), tl.uint32)
    index, b, split = tl.cast(index, tl.uint32), 0, 0
    if batch is not None or splits is not None:
        b, index = (index // (rows * cols)).to(tl.int32), index % (rows * cols)
    if splits is not None:
        b, split = b // splits, b % splits
    i, j = grouped_order(index, rows, cols, tl.minimum(tl.cast(GROUP_M, tl.uint32), rows))
    INDEX: tl.constexpr = tl.int64 if INT64_INDEX else tl.int32
    row, col = i.to(INDEX) * BLOCK_M, j.to(INDEX) * BLOCK_N
    if LOADS == "tma":
        # TMA is slow past the edge, so the last tile moves back and overlaps its neighbour. Both store the same bits.
        row, col = tl.maximum(tl.minimum(row, M - BLOCK_M), 0), tl.maximum(tl.minimum(col, N - BLOCK_N), 0)
    return b, split, row, col


@triton.jit(do_not_specialize=["batch", "splits", "M", "GROUP_M"])
def gemm_kernel(
    A,
    a_strides,
    B,  # for swiglu it has two heads: the gate and the up projection
    b_strides,
    C,  # with split-K it has one head for each partial sum
    c_strides,
    ScaleA,
    sa_strides,
    ScaleB,
    sb_strides,
    BlockA,  # block scales, which the main loop applies
    ba_strides,
    BlockB,
    bb_strides,
    Bias,
    Residual,
    r_strides,
    ExtraB,  # with EXTRA_N, these three are B, C and Residual again, since a TMA descriptor has one tile size
    ExtraC,
    ExtraResidual,
    batch,  # None for a single matrix
    splits,  # None without split-K
    M,
    N,
    K,
    GROUP_M,
    A_T: tl.constexpr,  # A is stored transposed
    B_T: tl.constexpr,
    PRE: tl.constexpr,
    ACT: tl.constexpr,
    APPROX: tl.constexpr,
    ACC_DTYPE: tl.constexpr,
    PRECISION: tl.constexpr,
    INT64_INDEX: tl.constexpr,
    M_DIVISOR: tl.constexpr,  # M is a multiple of it
    SCALE_COLS: tl.constexpr,  # see `block_scales_view`
    SCALE_STAGES: tl.constexpr,  # see `main_loop`
    SM: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    LOADS: tl.constexpr,
    SUBTILE: tl.constexpr,
    FLATTEN: tl.constexpr,  # persistent: each program loops over tiles
    STACKED: tl.constexpr,  # B's descriptor loads the gate and the up projection as one tile
    M_SUBTILES: tl.constexpr,  # with 2, the upper and lower halves of a tile have separate MMAs and accumulators
    EXTRA_N: tl.constexpr,  # what BLOCK_N has beyond a power of two. Those columns have their own accumulator
):
    """Compute C = epilogue(PRE(A) @ B), one BLOCK_M x BLOCK_N tile at a time."""
    SEPARATE_UP: tl.constexpr = ACT == "swiglu" and not STACKED
    BLOCK_SCALES: tl.constexpr = BlockA is not None
    ROWS: tl.constexpr = BLOCK_M // M_SUBTILES
    COLS: tl.constexpr = BLOCK_N - EXTRA_N
    if INT64_INDEX:
        M, N, K = tl.cast(M, tl.int64), tl.cast(N, tl.int64), tl.cast(K, tl.int64)
    M = M // M_DIVISOR * M_DIVISOR
    tiles, steps = tl.cdiv(M, BLOCK_M) * tl.cdiv(N, BLOCK_N), tl.cdiv(K, BLOCK_K)
    if batch is not None:
        tiles *= batch
    if splits is not None:
        tiles, steps = tiles * splits, tl.cdiv(steps, splits)
        gdc_launch_dependents(SM)
    # If the K loop could be empty, that path would get its own epilogue, and ptxas would serialise the MMAs.
    steps = tl.maximum(steps, 1)
    tl.assume(steps > 0)
    if FLATTEN:
        base, first, end, stride = 0, tl.program_id(0), tiles, tl.num_programs(0)
    else:
        # Constant bounds remove the loop, so that the store can reuse the loads' shared memory.
        base, first, end, stride = tl.program_id(0), 0, 1, 1
    for index in tl.range(first, end, stride, flatten=FLATTEN):
        b, split, row, col = _locate_tile(
            base + index, batch, splits, M, N, GROUP_M, BLOCK_M, BLOCK_N, LOADS, INT64_INDEX
        )
        prefetch_vectors(b, row, col, M, N, ScaleA, sa_strides, ScaleB, sb_strides, Bias, BLOCK_M, COLS, ACT, SM)
        a_view = operand_view(A, a_strides, b, 0, M, K, ROWS, BLOCK_K, A_T, LOADS)
        b_view = operand_view(B, b_strides, b, 0, K, N, BLOCK_K, COLS, B_T, LOADS)
        b2_view, scales = b_view, 0
        if SEPARATE_UP:
            b2_view = operand_view(B, b_strides, b, 1, K, N, BLOCK_K, BLOCK_N, B_T, LOADS)
        if EXTRA_N:
            b2_view = operand_view(ExtraB, b_strides, b, 0, K, N, BLOCK_K, EXTRA_N, B_T, LOADS)
        if BLOCK_SCALES:
            m = row + tl.arange(0, ROWS)
            scales = block_scales_view(BlockA, ba_strides, BlockB, bb_strides, b, m, col, M, N, K, SCALE_COLS)
        acc, acc2 = main_loop(
            a_view,
            b_view,
            b2_view,
            scales,
            row,
            col,
            split,
            steps,
            ROWS,
            COLS,
            BLOCK_K,
            A_T,
            B_T,
            LOADS,
            LOADS,
            PRE,
            ACC_DTYPE,
            PRECISION,
            SEPARATE_UP,
            STACKED,
            M_SUBTILES,
            BLOCK_SCALES,
            SCALE_STAGES,
            EXTRA_N,
        )

        c_view = matrix_view(C, c_strides, b, split, 0, M, N, ROWS, COLS // SUBTILE, LOADS)
        for i in tl.static_range(M_SUBTILES):
            acc_and_up = (acc2 if i else acc), (acc if EXTRA_N else acc2)
            if STACKED:
                acc_and_up = halves(acc_and_up[0])
            accs, ups = subtiles(acc_and_up[0], SUBTILE), subtiles(acc_and_up[1], SUBTILE)
            for j in tl.static_range(SUBTILE):
                top, left = row + i * ROWS, col + j * (COLS // SUBTILE)
                tile = epilogue(
                    accs[j],
                    ups[j],
                    b,
                    top,
                    left,
                    M,
                    N,
                    ScaleA,
                    sa_strides,
                    ScaleB,
                    sb_strides,
                    Bias,
                    Residual,
                    r_strides,
                    ACT,
                    APPROX,
                    LOADS,
                )
                store_tile(c_view, top, left, tile, LOADS)
        if EXTRA_N:
            extra = epilogue(
                acc2,
                acc2,
                b,
                row,
                col + COLS,
                M,
                N,
                ScaleA,
                sa_strides,
                ScaleB,
                sb_strides,
                Bias,
                ExtraResidual,
                r_strides,
                ACT,
                APPROX,
                LOADS,
            )
            extra_view = matrix_view(ExtraC, c_strides, b, split, 0, M, N, ROWS, EXTRA_N, LOADS)
            store_tile(extra_view, row, col + COLS, extra, LOADS)


@triton.jit(do_not_specialize=["splits", "M"])
def splitk_reduce_kernel(
    Partials,  # [batch, splits, M, N], or 2N wide for swiglu
    p_strides,
    C,
    c_strides,
    ScaleA,
    sa_strides,
    ScaleB,
    sb_strides,
    Bias,
    Residual,
    r_strides,
    splits,
    M,
    N,
    ACT: tl.constexpr,
    ACC_DTYPE: tl.constexpr,
    INT64_INDEX: tl.constexpr,
    SM: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
):
    """Add up split-K's partial sums and apply the epilogue. The order is fixed, so every run gives the same bits."""
    if INT64_INDEX:
        M, N = tl.cast(M, tl.int64), tl.cast(N, tl.int64)
    rows, cols = tl.cdiv(M, ROWS), tl.cdiv(N, COLS)
    b, index = tl.program_id(0) // (rows * cols), tl.program_id(0) % (rows * cols)
    row, col = index // cols * ROWS, index % cols * COLS
    acc = tl.zeros((ROWS, COLS), ACC_DTYPE)
    up = tl.zeros((ROWS, COLS), ACC_DTYPE)
    prefetch_vectors(b, row, col, M, N, ScaleA, sa_strides, ScaleB, sb_strides, Bias, ROWS, COLS, ACT, SM)
    gdc_wait(SM)
    for split in range(splits):
        view = matrix_view(Partials, p_strides, b, split, 0, M, N, ROWS, COLS, "pointers")
        acc += load_tile(view, row, col, ROWS, COLS, "pointers", MASK_ROWS=True)
        if ACT == "swiglu":
            view = matrix_view(Partials + N, p_strides, b, split, 0, M, N, ROWS, COLS, "pointers")
            up += load_tile(view, row, col, ROWS, COLS, "pointers", MASK_ROWS=True)
    tile = epilogue(
        acc,
        up,
        b,
        row,
        col,
        M,
        N,
        ScaleA,
        sa_strides,
        ScaleB,
        sb_strides,
        Bias,
        Residual,
        r_strides,
        ACT,
        False,
        "pointers",
    )
    store_tile(matrix_view(C, c_strides, b, 0, 0, M, N, ROWS, COLS, "pointers"), row, col, tile, "pointers")
