"""The loop over key tiles that every attention kernel runs.

`source` is (the view of K, the view of V, a list of blocks). With a block size Z the keys are the listed blocks, end
to end; with a Z of 0 they are the views' own rows. HIDE(s, n, mask) hides scores in the tiles that WHICH names:

- "none", or "all";
- "edges": those outside bounds[0] to bounds[1];
- "tail": all, and values from bounds[2] on are zeroed, for a view that reads past its sequence.
"""

import triton
import triton.language as tl

from tuner_kernels.jit import softmax
from tuner_kernels.jit.tiles import load


@triton.jit
def take(
    state, q, source, n, bounds, mask, scale, softcap,
    N: tl.constexpr, Z: tl.constexpr, LOADS: tl.constexpr, HIDE: tl.constexpr, WHICH: tl.constexpr,
):  # fmt: skip
    """Takes in the tile of keys that starts at n."""
    row = n
    if Z:
        row = tl.load(source[2] + n // Z) * Z + n % Z
    s, factor = softmax.scores(q, load(source[0], row, 0, N, q.shape[1], LOADS, WHICH != "none"), scale, softcap)
    if WHICH == "edges":
        if (n < bounds[0]) | (n >= bounds[1]):
            s = HIDE(s, n, mask)
    elif WHICH != "none":
        s = HIDE(s, n, mask)
    if LOADS == "descriptors" or LOADS == "paged_descriptors":
        # With the factor fused into the exponent, Intel's compiler keeps the raw scores live and spills V's tile.
        s, factor = s * factor, 1.0
    p, rescaled = softmax.step(state, s, factor)
    v = load(source[1], row, 0, N, state[0].shape[1], LOADS, WHICH != "none")
    if WHICH == "tail":
        # A weight of zero does not cancel a NaN.
        v = tl.where(tl.arange(0, N)[:, None] < bounds[2] - n, v, tl.zeros_like(v))
    return softmax.gather(rescaled, p, v)


@triton.jit
def sweep(
    state, q, source, lo, hi, bounds, mask, scale, softcap,
    N: tl.constexpr, Z: tl.constexpr, LOADS: tl.constexpr, HIDE: tl.constexpr, WHICH: tl.constexpr,
):  # fmt: skip
    acc, m, total = state
    for n in range(lo, hi, N):
        n = tl.multiple_of(n, N)
        acc, m, total = take((acc, m, total), q, source, n, bounds, mask, scale, softcap, N, Z, LOADS, HIDE, WHICH)
    return acc, m, total
