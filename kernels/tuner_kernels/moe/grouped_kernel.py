"""The grouped GEMM's Triton kernel: each group of A's rows is multiplied by its own expert's matrix."""

import triton
import triton.language as tl

from tuner_kernels.common.math import gdc_launch_dependents, gdc_wait, grouped_order
from tuner_kernels.common.tiles import gathered_view, matrix_view, store_tile
from tuner_kernels.gemm.epilogue import activate, halves, scale_and_bias
from tuner_kernels.gemm.main_loop import block_scales_view, main_loop, operand_view


@triton.jit
def _group_bounds(Offsets, expert, experts, M):
    """Return a group's first row and its number of rows. They lie within the M rows, whatever the offsets hold."""
    end = tl.minimum(tl.maximum(tl.load(Offsets + expert, expert < experts, 0), 0), M).to(tl.int32)
    first = tl.minimum(tl.maximum(tl.load(Offsets + expert - 1, (expert > 0) & (expert < experts), 0), 0), end)
    return first.to(tl.int32), (end - first).to(tl.int32)


@triton.jit
def _find_expert(Offsets, row_tile, experts, M, BLOCK_M: tl.constexpr, EXPERTS: tl.constexpr):
    """Return the expert of the `row_tile`-th tile along M, and how many tiles along M the experts before it have.

    Each group starts a new tile. Past the last group's tiles, the expert is `experts` or more.
    """
    _, rows = _group_bounds(Offsets, tl.arange(0, EXPERTS), experts, M)
    tiles = tl.cdiv(rows, BLOCK_M)
    earlier = tl.cumsum(tiles, 0) <= row_tile
    return tl.sum(earlier.to(tl.int32)), tl.sum(tl.where(earlier, tiles, 0))


@triton.jit(do_not_specialize=["experts", "M", "GROUP_M"])
def grouped_gemm_kernel(
    A,
    a_strides,
    B,  # its batches are the experts. With a gate it has two heads: the gate and the up projection
    b_strides,
    C,
    c_strides,
    ScaleA,
    sa_strides,
    ScaleB,
    sb_strides,
    BlockA,
    ba_strides,
    BlockB,
    bb_strides,
    Offsets,  # where each expert's rows end
    Gather,  # the row of A for each row of C, or None if they are the same
    experts,
    M,  # C's rows. With Gather, A may have fewer
    N,
    K,
    GROUP_M,
    B_T: tl.constexpr,  # B is stored transposed
    GATE: tl.constexpr,  # the gate's activation, or "none" if there is no gate
    EXPERTS: tl.constexpr,  # `experts`, rounded up to a power of two
    SCALE_COLS: tl.constexpr,  # see `block_scales_view`
    SCALE_STAGES: tl.constexpr,  # see `main_loop`
    SM: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    LOADS: tl.constexpr,
    STACKED: tl.constexpr,  # B's descriptor loads the gate and the up projection as one tile
):
    """Compute one tile of C. The host cannot know the groups' sizes, so it launches spare programs, which exit."""
    GATED: tl.constexpr = GATE != "none"
    SEPARATE_UP: tl.constexpr = GATED and not STACKED
    BLOCK_SCALES: tl.constexpr = BlockA is not None
    A_LOADS: tl.constexpr = LOADS if Gather is None else "gathered"
    # TMA clips a store only at the tensor's edge, and so would overwrite the next group's rows.
    C_STORES: tl.constexpr = "pointers" if LOADS == "tma" else LOADS
    gdc_wait(SM)
    gdc_launch_dependents(SM)

    cols = tl.cdiv(N, BLOCK_N)
    expert, earlier_tiles = _find_expert(Offsets, tl.program_id(0) // cols, experts, M, BLOCK_M, EXPERTS)
    if expert >= experts:
        return
    first, rows = _group_bounds(Offsets, expert, experts, M)
    row_tiles = tl.cdiv(rows, BLOCK_M)
    i, j = grouped_order(tl.program_id(0) - earlier_tiles * cols, row_tiles, cols, tl.minimum(GROUP_M, row_tiles))
    row, col = i * BLOCK_M, j * BLOCK_N

    # `m` holds the tile's rows of A, which also index A's scales. Rows past the group's end repeat its last.
    in_group = row + tl.arange(0, BLOCK_M) < rows
    m = first + tl.minimum(row + tl.arange(0, BLOCK_M), rows - 1)
    if Gather is None:
        a_view = matrix_view(A, a_strides, 0, 0, first, rows, K, BLOCK_M, BLOCK_K, LOADS)
    else:
        m = tl.load(Gather + m)
        a_view = gathered_view(A, a_strides, m, in_group, K)
    b_view = operand_view(B, b_strides, expert, 0, K, N, BLOCK_K, BLOCK_N, B_T, LOADS)
    up_view, scales = b_view, 0
    if SEPARATE_UP:
        up_view = operand_view(B, b_strides, expert, 1, K, N, BLOCK_K, BLOCK_N, B_T, LOADS)
    if BLOCK_SCALES:
        scales = block_scales_view(BlockA, ba_strides, BlockB, bb_strides, expert, m, col, M, N, K, SCALE_COLS)
    # If the K loop could be empty, that path would get its own epilogue, and ptxas would serialise the MMAs.
    steps = tl.maximum(tl.cdiv(K, BLOCK_K), 1)
    tl.assume(steps > 0)
    acc, up = main_loop(
        a_view,
        b_view,
        up_view,
        scales,
        row,
        col,
        0,
        steps,
        BLOCK_M,
        BLOCK_N,
        BLOCK_K,
        A_T=False,
        B_T=B_T,
        A_LOADS=A_LOADS,
        B_LOADS=LOADS,
        PRE="none",
        ACC_DTYPE=tl.float32,
        PRECISION="ieee",
        SEPARATE_UP=SEPARATE_UP,
        STACKED=STACKED,
        M_SUBTILES=1,
        BLOCK_SCALES=BLOCK_SCALES,
        SCALE_STAGES=SCALE_STAGES,
    )

    if STACKED:
        acc, up = halves(acc)
    n = col + tl.arange(0, BLOCK_N)
    tile = scale_and_bias(acc, expert, m, n, 0, M, N, ScaleA, sa_strides, ScaleB, sb_strides, None)
    if GATED:
        up = scale_and_bias(up, expert, m, n, N, M, N, ScaleA, sa_strides, ScaleB, sb_strides, None)
        tile = activate(tile, GATE, False) * up
    store_tile(matrix_view(C, c_strides, 0, 0, first, rows, N, BLOCK_M, BLOCK_N, C_STORES), row, col, tile, C_STORES)
