"""The online softmax that all attention kernels share.

Its state is (acc, m, total): the unnormalised output, each row's greatest score so far in base 2, and its weights' sum.
"""

import triton
import triton.language as tl

from tuner_kernels.jit.math import LN_2, LOG2_E, dot, tanh

# Finite, so that a row which has seen no key yet never computes inf - inf.
_LOWEST = tl.constexpr(-3.0e38)


@triton.jit
def begin(M: tl.constexpr, DV: tl.constexpr):
    return tl.zeros((M, DV), tl.float32), tl.full((M,), _LOWEST, tl.float32), tl.zeros((M,), tl.float32)


@triton.jit
def scores(q, k, scale, softcap):
    """Scores, and the positive factor that takes them to base 2. Kept apart, it fuses into the exponent's FMA."""
    s = dot(q, tl.trans(k), tl.zeros((q.shape[0], k.shape[0]), tl.float32), "ieee")
    if softcap is not None:
        s = tanh(s * (scale / softcap))
        scale = softcap
    return s, scale * LOG2_E


@triton.jit
def step(state, s, factor):
    """Takes in one tile of scores, -inf where hidden. Returns their weights and the rescaled state."""
    acc, m, total = state
    m_new = tl.maximum(m, tl.max(s, 1) * factor)
    p = tl.exp2(s * factor - m_new[:, None])
    shrink = tl.exp2(m - m_new)
    return p, (acc * shrink[:, None], m_new, total * shrink + tl.sum(p, 1))


@triton.jit
def gather(state, p, v):
    acc, m, total = state
    return dot(p.to(v.dtype), v, acc, "ieee"), m, total


@triton.jit
def finish(state):
    """The output and its natural log-sum-exp: zero and -inf for a row that saw no key."""
    acc, m, total = state
    empty = total == 0.0
    total = tl.where(empty, 1.0, total)
    return acc * (1.0 / total)[:, None], tl.where(empty, float("-inf"), (m + tl.log2(total)) * LN_2)
