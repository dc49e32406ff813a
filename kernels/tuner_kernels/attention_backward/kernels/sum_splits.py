"""The kernel that turns fp32 partial sums into a gradient."""

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["rows", "splits"])
def sum_splits_kernel(Parts, Out, rows, splits, scale, D: tl.constexpr, BLOCK_D: tl.constexpr, ROWS: tl.constexpr):
    """Sum Parts [rows, splits, D] over its splits, in order, and store `scale` times that in Out [rows, D]."""
    r, c = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, BLOCK_D)[None, :]
    mask = (r < rows) & (c < D)
    total = tl.zeros((ROWS, BLOCK_D), tl.float32)
    for split in range(splits):
        total += tl.load(Parts + (r * splits + split) * D + c, mask, 0.0)
    tl.store(Out + r * D + c, (total * scale).to(Out.dtype.element_ty), mask)
