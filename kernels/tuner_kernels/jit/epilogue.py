"""What a GEMM does to a finished tile."""

import triton
import triton.language as tl

from tuner_kernels.jit.math import LOG2_E, sigmoid

# gelu_tanh(x) = x * sigmoid(2 * sqrt(2 / pi) * (x + 0.044715 * x^3)), with the constants folded into base 2.
_GELU_X = tl.constexpr(-1.5957691216057308 * LOG2_E.value)
_GELU_X3 = tl.constexpr(_GELU_X.value * 0.044715)


@triton.jit
def add_bias(acc, Bias, col, N):
    if Bias is not None:
        n = col + tl.arange(0, acc.shape[1])
        acc += tl.load(Bias + n, n < N, 0.0).to(tl.float32)[None, :]
    return acc


@triton.jit
def activate(x, ACT: tl.constexpr):
    if ACT == "relu":
        x = tl.where(x < 0.0, 0.0, x)
    elif ACT == "gelu":
        x = 0.5 * x * (1.0 + tl.erf(x * 0.7071067811865476))
    elif ACT == "gelu_tanh":
        x = x / (1.0 + tl.exp2(x * (_GELU_X + _GELU_X3 * x * x)))
    elif ACT == "silu":
        x = x * sigmoid(x)
    return x


@triton.jit
def halves(acc):
    """The left and right halves of a tile. Finishing them in turn halves the shared memory that a store needs."""
    return acc.reshape(acc.shape[0], 2, acc.shape[1] // 2).permute(0, 2, 1).split()
