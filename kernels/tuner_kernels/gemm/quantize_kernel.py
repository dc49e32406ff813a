"""The Triton kernel that quantises activations to fp8."""

import triton
import triton.language as tl

from tuner_kernels.common.math import FP8_MAX, gdc_launch_dependents, gdc_wait, to_fp8
from tuner_kernels.common.tiles import load_tile, matrix_view, store_tile

# It keeps the scale of an all-zero row finite.
MIN_MAGNITUDE = tl.constexpr(1e-30)


@triton.jit(do_not_specialize=["rows"])
def quantize_kernel(
    X,
    x_strides,
    Out,
    out_strides,
    Scale,  # stored column by column
    rows,
    cols,
    BY_BLOCK: tl.constexpr,  # a scale covers C columns, and not a whole row
    SM: tl.constexpr,
    R: tl.constexpr,
    C: tl.constexpr,
):
    """Quantise one scale's columns in R rows, in R x C tiles: find each row's largest magnitude, and then scale."""
    gdc_wait(SM)
    gdc_launch_dependents(SM)
    groups, steps = (tl.cdiv(cols, C), 1) if BY_BLOCK else (1, tl.cdiv(cols, C))
    row, group = tl.program_id(0) // groups * R, tl.program_id(0) % groups
    source = matrix_view(X, x_strides, 0, 0, 0, rows, cols, R, C, "pointers")
    largest = tl.full((R,), MIN_MAGNITUDE, tl.float32)
    for step in range(steps):
        x = load_tile(source, row, (group + step) * C, R, C, "pointers", MASK_ROWS=True).to(tl.float32)
        largest = tl.maximum(largest, tl.max(tl.abs(x), 1))
    m = row + tl.arange(0, R)
    tl.store(Scale + tl.cast(group, tl.int64) * rows + m, largest / FP8_MAX, m < rows)
    inverse = tl.div_rn(tl.full((R,), FP8_MAX, tl.float32), largest)
    target = matrix_view(Out, out_strides, 0, 0, 0, rows, cols, R, C, "pointers")
    for step in range(steps):
        x = load_tile(source, row, (group + step) * C, R, C, "pointers", MASK_ROWS=True).to(tl.float32)
        store_tile(target, row, (group + step) * C, to_fp8(x * inverse[:, None], SM), "pointers")
