"""Small kernels that run after the gradients are accumulated."""

import triton
import triton.language as tl

from tuner_kernels.attention.kernels.prefill import sequence_extent


@triton.jit(do_not_specialize=["rows", "splits"])
def sum_splits_kernel(Parts, Out, rows, splits, scale, D: tl.constexpr, BLOCK_D: tl.constexpr, ROWS: tl.constexpr):
    """Sum Parts [rows, splits, D] over its splits, in order, and store `scale` times that in Out [rows, D]."""
    r, c = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, BLOCK_D)[None, :]
    mask = (r < rows) & (c < D)
    total = tl.zeros((ROWS, BLOCK_D), tl.float32)
    for split in range(splits):
        total += tl.load(Parts + (r * splits + split) * D + c, mask, 0.0)
    tl.store(Out + r * D + c, (total * scale).to(Out.dtype.element_ty), mask)


@triton.jit
def _zero_rows(X, rows, selected, width, row_stride, column_stride, BLOCK: tl.constexpr):
    for start in range(0, width, BLOCK):
        c = start + tl.arange(0, BLOCK)[None, :]
        pointers = X + rows.to(tl.int64)[:, None] * row_stride + c.to(tl.int64) * column_stride
        tl.store(pointers, tl.zeros(pointers.shape, X.dtype.element_ty), selected[:, None] & (c < width))


@triton.jit(do_not_specialize=["seqs", "tokens", "b_column_stride"])
def zero_unused_kernel(
    A, a_width, B, b_width, b_row_stride, b_column_stride, Cu, Used, seqs, tokens, BLOCK: tl.constexpr
):
    """Zero the rows of A and B that belong to no packed sequence. A is contiguous, and B may be None."""
    rows = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    # A binary search for each row's sequence: the last that starts at or before it.
    seq, candidates = rows * 0, seqs
    while candidates > 1:
        half = candidates // 2
        seq = tl.where(tl.load(Cu + seq + half) <= rows, seq + half, seq)
        candidates -= half
    start, length = sequence_extent(Cu, Used, seq)
    unused = ((rows < start) | (rows >= start + length)) & (rows < tokens)
    if tl.max(unused.to(tl.int32)) > 0:
        _zero_rows(A, rows, unused, a_width, a_width, 1, BLOCK)
        if B is not None:
            _zero_rows(B, rows, unused, b_width, b_row_stride, b_column_stride, BLOCK)
