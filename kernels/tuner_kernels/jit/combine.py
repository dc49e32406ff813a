"""Joins the parts of attention whose keys were split among programs."""

import triton
import triton.language as tl

from tuner_kernels.jit.ptx import wait_for_last_kernel


@triton.jit
def store_rows(Out, Lse, out, lse, split, b, h, token, valid, sizes, DV: tl.constexpr):
    """Stores to Out [batch, token, head, DV] and Lse [batch, head, token], or with `split` to such a part of each."""
    batch, tokens, heads = sizes
    b = (split * batch + b).to(tl.int64)
    c = tl.arange(0, out.shape[1])[None, :]
    rows = Out + ((b * tokens + token) * heads + h) * DV
    tl.store(rows[:, None] + c, out.to(Out.dtype.element_ty), valid[:, None] & (c < DV))
    if Lse is not None:
        tl.store(Lse + (b * heads + h) * tokens + token, lse, valid)


@triton.jit(do_not_specialize=["splits", "rows", "tokens", "heads"])
def combine_kernel(
    Parts, PartLse, Out, Lse, splits, rows, tokens, heads,
    DV: tl.constexpr, S: tl.constexpr, C: tl.constexpr, SM: tl.constexpr,
):  # fmt: skip
    """One program for C columns of one output row. A part that saw no key has a log-sum-exp of -inf."""
    pieces: tl.constexpr = (DV + C - 1) // C
    row = (tl.program_id(0) // pieces).to(tl.int64)
    c = tl.program_id(0) % pieces * C + tl.arange(0, C)
    at = (row // (tokens * heads) * heads + row % heads) * tokens + row // heads % tokens
    t = tl.arange(0, S).to(tl.int64)
    wait_for_last_kernel(SM)
    lse = tl.load(PartLse + t * rows + at, t < splits, float("-inf"))
    parts = tl.load(Parts + (t * rows + row)[:, None] * DV + c, (t < splits)[:, None] & (c < DV), 0.0)

    top = tl.max(lse)
    empty = top == float("-inf")
    weights = tl.exp(lse - tl.where(empty, 0.0, top))
    total = tl.where(empty, 1.0, tl.sum(weights))
    tl.store(Out + row * DV + c, (tl.sum(parts * weights[:, None], 0) / total).to(Out.dtype.element_ty), c < DV)
    if Lse is not None:
        tl.store(Lse + at, top + tl.log(total))
