"""What a GEMM does to a finished tile: scales, bias, activation, residual."""

import triton
import triton.language as tl

from tuner_kernels.jit.math import LOG2_E
from tuner_kernels.jit.ptx import prefetch
from tuner_kernels.jit.tiles import load, matrix

# gelu_tanh(x) = x * sigmoid(2 * sqrt(2 / pi) * (x + 0.044715 * x^3))
_GELU_X = tl.constexpr(1.5957691216057308)
_GELU_X3 = tl.constexpr(_GELU_X.value * 0.044715)


@triton.jit
def finish(
    acc, up, b, row, col, M, N, ScaleA, sa_strides, ScaleB, sb_strides, Bias, Residual, r_strides,
    ACT: tl.constexpr, APPROX: tl.constexpr, LOADS: tl.constexpr,
):  # fmt: skip
    """The output tile at (row, col). Only swiglu reads `up`, and "raw" leaves the sums as they are."""
    if ACT != "raw":
        R: tl.constexpr = acc.shape[0]
        C: tl.constexpr = acc.shape[1]
        m, n = row + tl.arange(0, R), col + tl.arange(0, C)
        acc = _activate(_affine(acc, b, m, n, 0, M, N, ScaleA, sa_strides, ScaleB, sb_strides, Bias), ACT, APPROX)
        if ACT == "swiglu":
            acc *= _affine(up, b, m, n, N, M, N, ScaleA, sa_strides, ScaleB, sb_strides, Bias)
        if Residual is not None:
            acc += load(matrix(Residual, r_strides, b, 0, 0, M, N, R, C, LOADS), row, col, R, C, LOADS, True)
    return acc


@triton.jit
def fetch_vectors(
    b, row, col, M, N, ScaleA, sa_strides, ScaleB, sb_strides, Bias,
    R: tl.constexpr, C: tl.constexpr, ACT: tl.constexpr, SM: tl.constexpr,
):  # fmt: skip
    """Starts a tile's scales and bias on their way to the cache, so that `finish` need not wait for memory."""
    if ScaleA is not None:
        prefetch(_scales(ScaleA, sa_strides, b, tl.minimum(row + tl.arange(0, R), M - 1)), SM)
    for head in tl.static_range(2 if ACT == "swiglu" else 1):
        n = head * N + tl.minimum(col + tl.arange(0, C), N - 1)
        if ScaleB is not None:
            prefetch(_scales(ScaleB, sb_strides, b, n), SM)
        if Bias is not None:
            prefetch(Bias + n, SM)


@triton.jit
def halves(acc):
    """The left and right halves of a tile."""
    return acc.reshape(acc.shape[0], 2, acc.shape[1] // 2).permute(0, 2, 1).split()


@triton.jit
def strips(acc, COUNT: tl.constexpr):
    """A tile in 1, 2 or 4 strips. Finishing them in turn divides the shared memory that a store needs."""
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
def _affine(acc, b, m, n, first, M, N, ScaleA, sa_strides, ScaleB, sb_strides, Bias):
    """`first` is where these N columns start among B's."""
    acc = acc.to(tl.float32)
    if ScaleA is not None:
        acc *= tl.load(_scales(ScaleA, sa_strides, b, m), m < M, 0.0)[:, None]
    if ScaleB is not None:
        acc *= tl.load(_scales(ScaleB, sb_strides, b, first + n), n < N, 0.0)[None, :]
    if Bias is not None:
        acc += tl.load(Bias + first + n, n < N, 0.0).to(tl.float32)[None, :]
    return acc


@triton.jit
def _scales(Scale, strides, b, index):
    return Scale + tl.cast(b, tl.int64) * strides[0] + index.to(tl.int64) * strides[1]


@triton.jit
def _activate(x, ACT: tl.constexpr, APPROX: tl.constexpr):
    if ACT == "relu":
        x = tl.where(x < 0.0, 0.0, x)
    elif ACT == "gelu":
        x = 0.5 * x * (1.0 + tl.erf(x * 0.7071067811865476))
    elif ACT == "gelu_tanh":
        x = _gated(x, _GELU_X, _GELU_X3, APPROX)
    elif ACT == "silu" or ACT == "swiglu":
        x = _gated(x, 1.0, 0.0, APPROX)
    return x


@triton.jit
def _gated(x, LINEAR: tl.constexpr, CUBIC: tl.constexpr, APPROX: tl.constexpr):
    """x * sigmoid(LINEAR * x + CUBIC * x^3)"""
    UNIT: tl.constexpr = 0.5 if APPROX else -LOG2_E
    if CUBIC == 0.0:
        z = x * (UNIT * LINEAR)
    else:
        z = x * (UNIT * LINEAR + UNIT * CUBIC * x * x)
    if APPROX:
        # One pass through the special-function unit, which is what an epilogue waits for, in place of two.
        half = 0.5 * x
        x = half + half * tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [z], tl.float32, True, 1)
    else:
        x = x / (1.0 + tl.exp2(z))
    return x
