"""Attention of one query tile over a band of keys: position p sees keys p - left to p + right."""

import triton
import triton.language as tl

from tuner_kernels.jit import softmax
from tuner_kernels.jit.tiles import load


@triton.jit
def _sweep(
    state, q, k_view, v_view, lo, hi, inner, rows, left, scale, softcap,
    N: tl.constexpr, LOADS: tl.constexpr, MASK: tl.constexpr,
):  # fmt: skip
    """Key tiles from lo to hi. `rows` has each row's position and last key; tiles within `inner` are wholly seen."""
    acc, m, total = state
    for n in range(lo, hi, N):
        n = tl.multiple_of(n, N)
        k = load(k_view, n, 0, N, q.shape[1], LOADS, MASK != "none")
        s, factor = softmax.scores(q, k, scale, softcap)
        if MASK == "all":
            s = _hide(s, n, rows, left)
        elif MASK == "edges":
            if (n < inner[0]) | (n >= inner[1]):
                s = _hide(s, n, rows, left)
        p, rescaled = softmax.step((acc, m, total), s, factor)
        v = load(v_view, n, 0, N, acc.shape[1], LOADS, MASK != "none")
        acc, m, total = softmax.gather(rescaled, p, v)
    return acc, m, total


@triton.jit
def _hide(s, n, rows, left):
    p, last = rows
    j = tl.arange(0, s.shape[1])[None, :]
    seen = j <= (last - n)[:, None]
    if left is not None:
        seen &= j >= (p - left - n)[:, None]
    return tl.where(seen, s, float("-inf"))


@triton.jit
def attend(
    q, k_view, v_view, p, p_min, p_max, keys, left, right, scale, softcap,
    N: tl.constexpr, DV: tl.constexpr, LOADS: tl.constexpr, PEEL: tl.constexpr,
):  # fmt: skip
    """The softmax state of rows at positions p, which lie between p_min and p_max. `left` may be None."""
    rows = (p, tl.minimum(p + right, keys - 1))
    hi = tl.minimum(p_max + right + 1, keys)
    inner_hi = tl.maximum(tl.minimum(p_min + right + 1, keys), 0) // N * N
    if left is None:
        lo = 0
        inner_lo = 0
    else:
        lo = tl.maximum(p_min - left, 0) // N * N
        inner_lo = tl.cdiv(tl.maximum(p_max - left, 0), N) * N
        inner_hi = tl.maximum(inner_hi, inner_lo)
    inner = (inner_lo, inner_hi)

    state = softmax.begin(q.shape[0], DV)
    if PEEL:
        if left is not None:
            edge = tl.minimum(inner_lo, hi)
            state = _sweep(state, q, k_view, v_view, lo, edge, inner, rows, left, scale, softcap, N, LOADS, "all")
        state = _sweep(
            state, q, k_view, v_view, inner_lo, inner_hi, inner, rows, left, scale, softcap, N, LOADS, "none"
        )
        state = _sweep(state, q, k_view, v_view, inner_hi, hi, inner, rows, left, scale, softcap, N, LOADS, "all")
    else:
        state = _sweep(state, q, k_view, v_view, lo, hi, inner, rows, left, scale, softcap, N, LOADS, "edges")
    return state
