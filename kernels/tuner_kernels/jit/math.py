"""Arithmetic that every kernel shares."""

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)
LN_2 = tl.constexpr(0.6931471805599453)


@triton.jit
def sigmoid(x):
    return 1.0 / (1.0 + tl.exp2(x * -LOG2_E))


INTERPRETED = tl.constexpr(not isinstance(sigmoid, triton.JITFunction))


@triton.jit
def tanh(x):
    # The series keeps the relative precision that the exponential form loses near zero.
    x2 = x * x
    series = x + x * x2 * (-1.0 / 3.0 + x2 * (2.0 / 15.0 + x2 * (-17.0 / 315.0 + x2 * (62.0 / 2835.0))))
    return tl.where(x2 < 0.1, series, 2.0 * sigmoid(2.0 * x) - 1.0)


@triton.jit
def dot(a, b, acc, PRECISION: tl.constexpr):
    if INTERPRETED:
        # The interpreter multiplies the bit patterns of bf16 operands.
        if a.dtype == tl.bfloat16:
            a = a.to(tl.float32)
            b = b.to(tl.float32)
    if a.dtype == tl.float32:
        acc = tl.dot(a, b, acc, input_precision=PRECISION)
    elif a.dtype == tl.int8:
        acc = tl.dot(a, b, acc, out_dtype=tl.int32)
    elif a.dtype.is_fp8():
        # Hopper sums fp8 products in about 14 bits. Like cuBLAS, move the sum into fp32 at least every 128 of them.
        acc = tl.dot(a, b, acc, max_num_imprecise_acc=a.shape[1] if a.shape[1] < 128 else 128)
    else:
        acc = tl.dot(a, b, acc)
    return acc


@triton.jit
def grouped(index, rows, cols, group):
    """The cell of a rows x cols grid that `index` visits: `group` rows at a time, column by column, to share cache."""
    first = index // (group * cols) * group
    height = tl.minimum(rows - first, group)
    index -= first * cols
    return first + index % height, index // height
