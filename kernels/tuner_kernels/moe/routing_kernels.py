"""The Triton kernels that routing.py launches. It explains slots and rows."""

import triton
import triton.language as tl

from tuner_kernels.common.math import gdc_launch_dependents, gdc_wait


@triton.jit(do_not_specialize=["slots"])
def sort_kernel(Ids, Offsets, Tokens, Rows, slots, TOP_K: tl.constexpr, SM: tl.constexpr, BLOCK: tl.constexpr):
    """Give rows to one expert's slots. Each program reads all the ids, so that one launch with no atomics is enough."""
    gdc_wait(SM)
    gdc_launch_dependents(SM)
    expert = tl.program_id(0)
    # A counting sort: this expert's rows start after those of all the slots with a lower id.
    earlier = tl.zeros((BLOCK,), tl.int32)
    for start in range(0, slots, BLOCK):
        slot = start + tl.arange(0, BLOCK)
        ids = tl.load(Ids + slot, slot < slots, -1)
        earlier += ((ids >= 0) & (ids < expert)).to(tl.int32)
    end = tl.sum(earlier)
    for start in range(0, slots, BLOCK):
        slot = start + tl.arange(0, BLOCK)
        chosen = tl.load(Ids + slot, slot < slots, -1) == expert
        row = end + tl.cumsum(chosen.to(tl.int32), 0) - 1
        tl.store(Tokens + row, slot // TOP_K, chosen)
        tl.store(Rows + slot, row, chosen)
        end += tl.sum(chosen.to(tl.int32))
    tl.store(Offsets + expert, end)


@triton.jit
def _token_and_columns(width, COLS: tl.constexpr):
    parts = tl.cdiv(width, COLS)
    return tl.program_id(0) // parts, tl.program_id(0) % parts * COLS + tl.arange(0, COLS)


@triton.jit
def _row_of(Ids, Rows, slot, experts):
    """Return whether a slot has a row, and that row."""
    expert = tl.load(Ids + slot)
    local = (expert >= 0) & (expert < experts)
    return local, tl.load(Rows + slot, local, 0).to(tl.int64)


@triton.jit(do_not_specialize=["experts"])
def copy_to_rows_kernel(X, Ids, Rows, Out, experts, width, TOP_K: tl.constexpr, SM: tl.constexpr, COLS: tl.constexpr):
    """Copy COLS columns of one token to each of its rows."""
    gdc_wait(SM)
    token, col = _token_and_columns(width, COLS)
    x = tl.load(X + token.to(tl.int64) * width + col, col < width)
    for choice in tl.static_range(TOP_K):
        local, row = _row_of(Ids, Rows, token * TOP_K + choice, experts)
        tl.store(Out + row * width + col, x, col < tl.where(local, width, 0))


@triton.jit(do_not_specialize=["experts"])
def weighted_sum_kernel(
    Y, Weights, Ids, Rows, Out, experts, width, TOP_K: tl.constexpr, SM: tl.constexpr, COLS: tl.constexpr
):
    """Sum COLS columns of one token in fp32. The order is that of its slots, so every run gives the same bits."""
    gdc_wait(SM)
    token, col = _token_and_columns(width, COLS)
    total = tl.zeros((COLS,), tl.float32)
    for choice in tl.static_range(TOP_K):
        local, row = _row_of(Ids, Rows, token * TOP_K + choice, experts)
        weight = tl.load(Weights + token * TOP_K + choice, local, 0.0).to(tl.float32)
        total += weight * tl.load(Y + row * width + col, col < tl.where(local, width, 0), 0.0).to(tl.float32)
    tl.store(Out + token.to(tl.int64) * width + col, total.to(Out.dtype.element_ty), col < width)
