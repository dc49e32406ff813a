"""The flash attention core that every attention kernel calls: online softmax over the key tiles of one query tile.

Names that the functions share:

- `state` is (acc, m_i, l_i): the unnormalised output, each row's maximum score in base 2, and its softmax denominator.
- `kv` is (view of K, view of V). With a SPARSE_BLOCK size it also points at a list of block numbers, and the keys are
  those blocks laid end to end.
- `bounds` is (inner_lo, inner_hi, keys). Every row sees all keys from inner_lo to inner_hi, and `keys` is their count.
- `scoring` is (scale,), or with ALiBi (scale, each row's slope in base 2, each row's position).
- `MASK_FN(s, n, mask)` sets the hidden scores of the key tile at n to -inf. MASK_TILES says which tiles it runs on:
  "none", "all", "edges" (those outside the inner range), or "tail" (all, and values past the last key are zeroed).
"""

import triton
import triton.language as tl

from tuner_kernels.common.math import INTERPRETED, LN_2, LOG2_E, dot, tanh
from tuner_kernels.common.tiles import load_tile

# Finite, so that a row which has seen no key yet never computes inf - inf.
LOWEST_SCORE = tl.constexpr(-3.0e38)
SMALLEST_SCALE = tl.constexpr(2.0**-120)


@triton.jit
def softmax_init(BLOCK_M: tl.constexpr, BLOCK_DV: tl.constexpr):
    """Return the state of a query tile that has seen no key."""
    return (
        tl.zeros((BLOCK_M, BLOCK_DV), tl.float32),
        tl.full((BLOCK_M,), LOWEST_SCORE, tl.float32),
        tl.zeros((BLOCK_M,), tl.float32),
    )


@triton.jit
def _qk_scores(q, k, scale, softcap):
    """Return the scores, and the positive factor that scales them to base 2. Applied later, it fuses into an FMA."""
    s = dot(q, tl.trans(k), tl.zeros((q.shape[0], k.shape[0]), tl.float32), "ieee")
    if softcap is not None:
        s = tanh(s * (scale / softcap))
        scale = softcap
    return s, scale * LOG2_E


@triton.jit
def _softmax_update(state, s, qk_scale):
    """Return a tile's unnormalised probabilities, and the state rescaled to the new row maxima."""
    acc, m_i, l_i = state
    m_new = tl.maximum(m_i, tl.max(s, 1) * qk_scale)
    p = tl.exp2(s * qk_scale - m_new[:, None])
    alpha = tl.exp2(m_i - m_new)
    return p, (acc * alpha[:, None], m_new, l_i * alpha + tl.sum(p, 1))


@triton.jit
def _accumulate_pv(state, p, v):
    acc, m_i, l_i = state
    return dot(p.to(v.dtype), v, acc, "ieee"), m_i, l_i


@triton.jit
def softmax_finalize(state):
    """Return the output and its natural log-sum-exp. A row that saw no key gets zeros and -inf."""
    acc, m_i, l_i = state
    empty = l_i == 0.0
    l_i = tl.where(empty, 1.0, l_i)
    return acc * (1.0 / l_i)[:, None], tl.where(empty, float("-inf"), (m_i + tl.log2(l_i)) * LN_2)


@triton.jit
def load_per_head(X, strides, b, h):
    """Load X[b, h] as fp32."""
    return tl.load(X + b * strides[0] + h * strides[1]).to(tl.float32)


@triton.jit
def scoring_of(scale, Slopes, slope_strides, QDescale, KDescale, descale_strides, b, h, kv_head, positions):
    """Return `scoring` for a query tile of sequence b. `h` is its head, or each row's. Any pointer may be None."""
    if QDescale is not None:
        scale *= load_per_head(QDescale, descale_strides[0], b, kv_head)
    if KDescale is not None:
        scale *= load_per_head(KDescale, descale_strides[1], b, kv_head)
    if Slopes is None:
        scoring = (scale,)
    else:
        scoring = (scale, load_per_head(Slopes, slope_strides, b, h + positions * 0) * LOG2_E, positions)
    return scoring


@triton.jit
def add_sinks(out, lse, sinks):
    """Return the output and log-sum-exp with one more logit in each row's softmax, whose value is zero."""
    largest = tl.maximum(tl.maximum(lse, sinks.to(tl.float32)), LOWEST_SCORE)
    share = tl.exp(lse - largest)
    denominator = share + tl.exp(sinks.to(tl.float32) - largest)
    empty = denominator == 0.0
    denominator = tl.where(empty, 1.0, denominator)
    return out * (share / denominator)[:, None], tl.where(empty, float("-inf"), largest + tl.log(denominator))


@triton.jit
def _widen(x, dtype: tl.constexpr):
    """Convert an fp8 tile to a 16-bit dtype, which is exact. Return any other tile as it is."""
    if x.dtype.is_fp8():
        if INTERPRETED:
            # Its direct conversion of e5m2 to fp16 loses subnormal values.
            x = x.to(tl.float32)
        x = x.to(dtype)
    return x


@triton.jit
def _to_fp16(q):
    """Convert bf16 queries to fp16. Return q / factor and the factor, a power of two that keeps them in range."""
    exponents = (q.to(tl.int16, bitcast=True).to(tl.int32) >> 7) & 255
    # Infinities and NaN must not affect the other rows. The floor keeps both factors within fp32's range.
    largest = tl.maximum(tl.max(tl.where(exponents == 255, 0, exponents)), 15)
    # The largest query lands in [2**14, 2**15), so those down to 2**-31 of it stay exact.
    factor = ((largest - 14) << 23).to(tl.float32, bitcast=True)
    inverse = ((254 + 14 - largest) << 23).to(tl.float32, bitcast=True)
    return (q.to(tl.float32) * inverse).to(tl.float16), factor


@triton.jit
def attend_block(
    state,
    q,
    kv,
    n,
    bounds,
    mask,
    scoring,
    softcap,
    BLOCK_N: tl.constexpr,
    SPARSE_BLOCK: tl.constexpr,
    LOADS: tl.constexpr,
    MASK_FN: tl.constexpr,
    MASK_TILES: tl.constexpr,
):
    """Update the state with the key tile that starts at n."""
    inner_lo, inner_hi, keys = bounds
    row = n
    if SPARSE_BLOCK:
        row = tl.load(kv[2] + n // SPARSE_BLOCK) * SPARSE_BLOCK + n % SPARSE_BLOCK
    k = load_tile(kv[0], row, 0, BLOCK_N, q.shape[1], LOADS, MASK_ROWS=MASK_TILES != "none")
    scale = scoring[0]
    if k.dtype.is_fp8():
        if q.dtype == tl.bfloat16:
            # fp8 converts to bf16 only by way of fp16, in slow instructions. The compiler moves this out of the loop.
            q, factor = _to_fp16(q)
            # A scale that underflowed to zero would turn a masked score of -inf into NaN.
            scale = scale * factor + SMALLEST_SCALE
    s, qk_scale = _qk_scores(q, _widen(k, q.dtype), scale, softcap)
    if len(scoring) == 3:
        distance = tl.abs((scoring[2] - n)[:, None] - tl.arange(0, BLOCK_N)[None, :]).to(tl.float32)
        s, qk_scale = s * qk_scale - scoring[1][:, None] * distance, 1.0
    if MASK_TILES == "edges":
        if (n < inner_lo) | (n >= inner_hi):
            s = MASK_FN(s, n, mask)
    elif MASK_TILES != "none":
        s = MASK_FN(s, n, mask)
    if LOADS == "descriptors" or LOADS == "paged_descriptors":
        # With the scale fused into the exponent, Intel's compiler keeps the raw scores live and spills V's tile.
        s, qk_scale = s * qk_scale, 1.0
    p, rescaled = _softmax_update(state, s, qk_scale)
    v = load_tile(kv[1], row, 0, BLOCK_N, state[0].shape[1], LOADS, MASK_ROWS=MASK_TILES != "none")
    # Probabilities fit fp16, to which fp8 converts in the fewest instructions.
    v = _widen(v, tl.float16)
    if MASK_TILES == "tail":
        # Memory past the sequence may hold NaN, and 0 * NaN is NaN.
        v = tl.where(tl.arange(0, BLOCK_N)[:, None] < keys - n, v, tl.zeros_like(v))
    return _accumulate_pv(rescaled, p, v)


@triton.jit
def attn_fwd_inner(
    state,
    q,
    kv,
    lo,
    hi,
    bounds,
    mask,
    scoring,
    softcap,
    BLOCK_N: tl.constexpr,
    SPARSE_BLOCK: tl.constexpr,
    LOADS: tl.constexpr,
    MASK_FN: tl.constexpr,
    MASK_TILES: tl.constexpr,
):
    """Update the state with the key tiles from lo to hi. This is the main loop."""
    acc, m_i, l_i = state
    for n in range(lo, hi, BLOCK_N):
        n = tl.multiple_of(n, BLOCK_N)
        acc, m_i, l_i = attend_block(
            (acc, m_i, l_i), q, kv, n, bounds, mask, scoring, softcap, BLOCK_N, SPARSE_BLOCK, LOADS, MASK_FN, MASK_TILES
        )
    return acc, m_i, l_i


@triton.jit
def visible_range(p, keys, left, right, chunk):
    """Return the first key that position p sees, and one past the last. Neither decreases as p increases."""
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
def apply_mask(s, n, mask):
    """Set the scores outside each row's range of keys to -inf. `mask` is (end,) or (end, first), for each row."""
    j = tl.arange(0, s.shape[1])[None, :]
    visible = j < (mask[0] - n)[:, None]
    if len(mask) == 2:
        visible &= j >= (mask[1] - n)[:, None]
    return tl.where(visible, s, float("-inf"))


@triton.jit
def attend_window(
    q,
    kv,
    positions,  # (each query's position among the keys, the least of them, the greatest)
    keys,
    split,  # (index, count) to attend to one part of the keys, or (0,) for all of them
    left,  # may be None
    right,
    chunk,  # may be None
    scoring,
    softcap,  # may be None
    BLOCK_N: tl.constexpr,
    SPARSE_BLOCK: tl.constexpr,
    BLOCK_DV: tl.constexpr,
    LOADS: tl.constexpr,
    PEEL: tl.constexpr,
    READS_PAST_END: tl.constexpr,  # past `keys`, the views read other memory and not zeros
):
    """Return a query tile's output and log-sum-exp. Position p sees keys p - left to p + right, in its own chunk."""
    first, end = visible_range(positions[0], keys, left, right, chunk)
    lo, inner_hi = visible_range(positions[1], keys, left, right, chunk)
    inner_lo, hi = visible_range(positions[2], keys, left, right, chunk)
    HAS_LEFT_EDGE: tl.constexpr = (left is not None) or (chunk is not None)
    if HAS_LEFT_EDGE:
        mask = (end, first)
    else:
        mask = (end,)

    lo = lo // BLOCK_N * BLOCK_N
    if len(split) == 2:
        keys_per_split = tl.cdiv(tl.cdiv(tl.maximum(hi - lo, 0), BLOCK_N), split[1]) * BLOCK_N
        lo += split[0] * keys_per_split
        hi = tl.minimum(hi, lo + keys_per_split)
    inner_lo = tl.maximum(tl.cdiv(inner_lo, BLOCK_N) * BLOCK_N, lo)
    inner_hi = tl.maximum(tl.minimum(inner_hi, hi) // BLOCK_N * BLOCK_N, inner_lo)
    bounds = (inner_lo, inner_hi, keys)
    stop = hi
    if READS_PAST_END:
        stop = tl.minimum(hi, keys // BLOCK_N * BLOCK_N)

    state = softmax_init(q.shape[0], BLOCK_DV)
    if PEEL:
        # The masked tiles at each edge get loops of their own, so that the main loop has no mask.
        if HAS_LEFT_EDGE:
            edge = tl.minimum(inner_lo, stop)
            state = attn_fwd_inner(
                state, q, kv, lo, edge, bounds, mask, scoring, softcap, BLOCK_N, SPARSE_BLOCK, LOADS, apply_mask, "all"
            )
        state = attn_fwd_inner(
            state,
            q,
            kv,
            inner_lo,
            inner_hi,
            bounds,
            mask,
            scoring,
            softcap,
            BLOCK_N,
            SPARSE_BLOCK,
            LOADS,
            apply_mask,
            "none",
        )
        state = attn_fwd_inner(
            state,
            q,
            kv,
            inner_hi,
            stop,
            bounds,
            mask,
            scoring,
            softcap,
            BLOCK_N,
            SPARSE_BLOCK,
            LOADS,
            apply_mask,
            "all",
        )
    else:
        state = attn_fwd_inner(
            state, q, kv, lo, stop, bounds, mask, scoring, softcap, BLOCK_N, SPARSE_BLOCK, LOADS, apply_mask, "edges"
        )
    acc, m_i, l_i = state
    if READS_PAST_END:
        if (lo <= stop) & (stop < hi):
            acc, m_i, l_i = attend_block(
                state, q, kv, stop, bounds, mask, scoring, softcap, BLOCK_N, SPARSE_BLOCK, LOADS, apply_mask, "tail"
            )
    return softmax_finalize((acc, m_i, l_i))
