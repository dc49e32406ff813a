"""Attention of one query tile over a band of keys: position p sees p - left to p + right, within its own chunk."""

import triton
import triton.language as tl

from tuner_kernels.jit import softmax
from tuner_kernels.jit.sweep import sweep, take


@triton.jit
def _reach(p, keys, left, right, chunk):
    """The first key that position p sees, and one past the last. Neither ever falls as p rises."""
    first = 0
    end = tl.minimum(p + right + 1, keys)
    if left is not None:
        first = tl.maximum(p - left, 0)
    if chunk is not None:
        start = tl.maximum(p, 0) // chunk * chunk
        first = tl.maximum(start, first)
        end = tl.minimum(end, tl.where(p < 0, 0, start + chunk))
    return first, tl.maximum(end, 0)


@triton.jit
def hide(s, n, mask):
    """`mask` has one past each row's last key, and maybe its first."""
    j = tl.arange(0, s.shape[1])[None, :]
    seen = j < (mask[0] - n)[:, None]
    if len(mask) == 2:
        seen &= j >= (mask[1] - n)[:, None]
    return tl.where(seen, s, float("-inf"))


@triton.jit
def attend(
    q, source, rows, keys, split, left, right, chunk, scale, softcap,
    N: tl.constexpr, Z: tl.constexpr, DV: tl.constexpr, LOADS: tl.constexpr, PEEL: tl.constexpr, OVERRUNS: tl.constexpr,
):  # fmt: skip
    """The output and log-sum-exp of all the keys, or if `split` is (index, count), of that part of them.

    `rows` has the queries' positions, then the least and the greatest. `left` and `chunk` may be None.
    OVERRUNS says that the views read whatever lies past `keys`, and not zeros.
    """
    first, end = _reach(rows[0], keys, left, right, chunk)
    lo, inner_hi = _reach(rows[1], keys, left, right, chunk)
    inner_lo, hi = _reach(rows[2], keys, left, right, chunk)
    BEHIND: tl.constexpr = (left is not None) or (chunk is not None)
    if BEHIND:
        mask = (end, first)
    else:
        mask = (end,)

    lo = lo // N * N
    if len(split) == 2:
        share = tl.cdiv(tl.cdiv(tl.maximum(hi - lo, 0), N), split[1]) * N
        lo += split[0] * share
        hi = tl.minimum(hi, lo + share)
    # Every row sees all of the tiles from inner_lo to inner_hi.
    inner_lo = tl.maximum(tl.cdiv(inner_lo, N) * N, lo)
    inner_hi = tl.maximum(tl.minimum(inner_hi, hi) // N * N, inner_lo)
    bounds = (inner_lo, inner_hi, keys)
    stop = hi
    if OVERRUNS:
        stop = tl.minimum(hi, keys // N * N)

    state = softmax.begin(q.shape[0], DV)
    if PEEL:
        if BEHIND:
            edge = tl.minimum(inner_lo, stop)
            state = sweep(state, q, source, lo, edge, bounds, mask, scale, softcap, N, Z, LOADS, hide, "all")
        state = sweep(state, q, source, inner_lo, inner_hi, bounds, mask, scale, softcap, N, Z, LOADS, hide, "none")
        state = sweep(state, q, source, inner_hi, stop, bounds, mask, scale, softcap, N, Z, LOADS, hide, "all")
    else:
        state = sweep(state, q, source, lo, stop, bounds, mask, scale, softcap, N, Z, LOADS, hide, "edges")
    acc, m, total = state
    if OVERRUNS:
        if (lo <= stop) & (stop < hi):
            acc, m, total = take(state, q, source, stop, bounds, mask, scale, softcap, N, Z, LOADS, hide, "tail")
    return softmax.finish((acc, m, total))
