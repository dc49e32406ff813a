"""Device code for the GEMM's epilogue: scales, bias, activation and residual.

The epilogue reads three vectors: ScaleA for each row, and ScaleB and Bias for each column. Any of them may be None.
A scale's strides are those between batches and between elements.
"""

import triton
import triton.language as tl

from tuner_kernels.common.math import LOG2_E, prefetch
from tuner_kernels.common.tiles import load_tile, matrix_view

# gelu_tanh(x) = x * sigmoid(2 * sqrt(2 / pi) * (x + 0.044715 * x^3))
_GELU_X = tl.constexpr(1.5957691216057308)
_GELU_X3 = tl.constexpr(_GELU_X.value * 0.044715)


@triton.jit
def epilogue(
    acc,
    up,
    b,
    row,
    col,
    M,
    N,
    ScaleA,
    sa_strides,
    ScaleB,
    sb_strides,
    Bias,
    Residual,
    r_strides,
    ACT: tl.constexpr,
    APPROX: tl.constexpr,
    LOADS: tl.constexpr,
):
    """Return the output tile at (row, col) of batch b, from its accumulator.

    Only swiglu reads `up`, the up projection's accumulator. ACT "raw" returns the accumulator unchanged.
    """
    if ACT != "raw":
        R: tl.constexpr = acc.shape[0]
        C: tl.constexpr = acc.shape[1]
        m, n = row + tl.arange(0, R), col + tl.arange(0, C)
        acc = scale_and_bias(acc, b, m, n, 0, M, N, ScaleA, sa_strides, ScaleB, sb_strides, Bias)
        acc = activate(acc, ACT, APPROX)
        if ACT == "swiglu":
            acc *= scale_and_bias(up, b, m, n, N, M, N, ScaleA, sa_strides, ScaleB, sb_strides, Bias)
        if Residual is not None:
            view = matrix_view(Residual, r_strides, b, 0, 0, M, N, R, C, LOADS)
            acc += load_tile(view, row, col, R, C, LOADS, MASK_ROWS=True)
    return acc


@triton.jit
def prefetch_vectors(
    b,
    row,
    col,
    M,
    N,
    ScaleA,
    sa_strides,
    ScaleB,
    sb_strides,
    Bias,
    R: tl.constexpr,
    C: tl.constexpr,
    ACT: tl.constexpr,
    SM: tl.constexpr,
):
    """Prefetch an R x C tile's scales and bias, so that the epilogue does not wait for memory."""
    if ScaleA is not None:
        prefetch(_scale_pointers(ScaleA, sa_strides, b, tl.minimum(row + tl.arange(0, R), M - 1)), SM)
    for half in tl.static_range(2 if ACT == "swiglu" else 1):
        n = half * N + tl.minimum(col + tl.arange(0, C), N - 1)
        if ScaleB is not None:
            prefetch(_scale_pointers(ScaleB, sb_strides, b, n), SM)
        if Bias is not None:
            prefetch(Bias + n, SM)


@triton.jit
def halves(acc):
    """Split a tile into its left and right halves."""
    return acc.reshape(acc.shape[0], 2, acc.shape[1] // 2).permute(0, 2, 1).split()


@triton.jit
def subtiles(acc, COUNT: tl.constexpr):
    """Split a tile along N into 1, 2 or 4 subtiles. Storing them one at a time needs less shared memory."""
    if COUNT == 1:
        parts = (acc,)
    elif COUNT == 2:
        parts = halves(acc)
    else:
        left, right = halves(acc)
        left, right = halves(left), halves(right)
        parts = left[0], left[1], right[0], right[1]
    return parts


@triton.jit
def scale_and_bias(acc, b, m, n, first, M, N, ScaleA, sa_strides, ScaleB, sb_strides, Bias):
    """Return acc * ScaleA[m] * ScaleB[n] + Bias[n] in fp32. `first` is 0, or N for swiglu's up projection."""
    acc = acc.to(tl.float32)
    if ScaleA is not None:
        acc *= tl.load(_scale_pointers(ScaleA, sa_strides, b, m), m < M, 0.0)[:, None]
    if ScaleB is not None:
        acc *= tl.load(_scale_pointers(ScaleB, sb_strides, b, first + n), n < N, 0.0)[None, :]
    if Bias is not None:
        acc += tl.load(Bias + first + n, n < N, 0.0).to(tl.float32)[None, :]
    return acc


@triton.jit
def _scale_pointers(Scale, strides, b, index):
    return Scale + tl.cast(b, tl.int64) * strides[0] + index.to(tl.int64) * strides[1]


@triton.jit
def activate(x, ACT: tl.constexpr, APPROX: tl.constexpr):
    """Apply an activation to an fp32 tile. For swiglu that is the gate's, silu."""
    if ACT == "relu":
        x = tl.where(x < 0.0, 0.0, x)
    elif ACT == "gelu":
        x = 0.5 * x * (1.0 + tl.erf(x * 0.7071067811865476))
    elif ACT == "gelu_tanh":
        x = _sigmoid_gate(x, _GELU_X, _GELU_X3, APPROX)
    elif ACT == "silu" or ACT == "swiglu":
        x = _sigmoid_gate(x, 1.0, 0.0, APPROX)
    return x


@triton.jit
def _sigmoid_gate(x, LINEAR: tl.constexpr, CUBIC: tl.constexpr, APPROX: tl.constexpr):
    """Return x * sigmoid(LINEAR * x + CUBIC * x^3). APPROX uses NVIDIA's tanh instruction."""
    UNIT: tl.constexpr = 0.5 if APPROX else -LOG2_E
    if CUBIC == 0.0:
        z = x * (UNIT * LINEAR)
    else:
        z = x * (UNIT * LINEAR + UNIT * CUBIC * x * x)
    if APPROX:
        # The special-function unit is the epilogue's bottleneck. This uses it once, and exp2 with a division twice.
        half = 0.5 * x
        x = half + half * tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [z], tl.float32, True, 1)
    else:
        x = x / (1.0 + tl.exp2(z))
    return x
