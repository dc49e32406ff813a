"""Device code that every kernel shares: arithmetic, tile ordering, and NVIDIA's scheduling hints.

SM is the target's compute capability, such as 90. It is 0 on other vendors' GPUs, where the hints compile to nothing.
"""

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)
LN_2 = tl.constexpr(0.6931471805599453)
FP8_MAX = tl.constexpr(448.0)  # of e4m3


@triton.jit
def sigmoid(x):
    """Return 1 / (1 + exp(-x))."""
    return 1.0 / (1.0 + tl.exp2(x * -LOG2_E))


# Whether this process runs kernels in Triton's interpreter.
INTERPRETED = tl.constexpr(not isinstance(sigmoid, triton.JITFunction))


@triton.jit
def tanh(x):
    """Return tanh(x) without a vendor's libdevice."""
    # The Taylor series keeps the relative precision that the exponential form loses near zero.
    x2 = x * x
    series = x + x * x2 * (-1.0 / 3.0 + x2 * (2.0 / 15.0 + x2 * (-17.0 / 315.0 + x2 * (62.0 / 2835.0))))
    return tl.where(x2 < 0.1, series, 2.0 * sigmoid(2.0 * x) - 1.0)


@triton.jit
def dot(a, b, acc, PRECISION: tl.constexpr):
    """Return acc + a @ b, with the `tl.dot` options that the dtype needs. PRECISION applies only to fp32."""
    if INTERPRETED:
        # The interpreter would multiply the bit patterns of bf16 operands as integers.
        if a.dtype == tl.bfloat16:
            a = a.to(tl.float32)
            b = b.to(tl.float32)
    if a.dtype == tl.float32:
        acc = tl.dot(a, b, acc, input_precision=PRECISION)
    elif a.dtype == tl.int8:
        acc = tl.dot(a, b, acc, out_dtype=tl.int32)
    elif a.dtype.is_fp8():
        # Hopper accumulates fp8 in about 14 bits. Like cuBLAS, promote the sum to fp32 at least every 128 terms.
        acc = tl.dot(a, b, acc, max_num_imprecise_acc=a.shape[1] if a.shape[1] < 128 else 128)
    else:
        acc = tl.dot(a, b, acc)
    return acc


@triton.jit
def to_fp8(x, SM: tl.constexpr):
    """Round fp32 values within e4m3's range to the nearest e4m3, ties to even."""
    if SM:
        rounded = x.to(tl.float8e4nv)
    else:
        # The conversions of the interpreter and of Triton XPU 3.3 round some values wrongly.
        size = tl.abs(x)
        exponent = tl.maximum(size.to(tl.int32, bitcast=True) >> 23, 127 - 6)
        # Adding a number whose last bit is worth one fp8 step rounds to that step.
        shift = ((exponent + 20) << 23).to(tl.float32, bitcast=True)
        steps = (size + shift).to(tl.int32, bitcast=True) - shift.to(tl.int32, bitcast=True)
        bits = tl.where(size <= 464.0, (exponent - (127 - 6)) * 8 + steps, 127) + tl.where(x < 0, 128, 0)
        rounded = bits.to(tl.uint8).to(tl.float8e4nv, bitcast=True)
    return rounded


@triton.jit
def grouped_order(index, rows, cols, group):
    """Map a program's index to a (row, column) of a grid of tiles, in the grouped order of Triton's matmul tutorial.

    It visits `group` rows at a time, column by column, so that programs which run together share the L2 cache.
    """
    first = index // (group * cols) * group
    height = tl.minimum(rows - first, group)
    index -= first * cols
    return first + index % height, index // height


@triton.jit
def prefetch(pointers, SM: tl.constexpr):
    """Prefetch these addresses into the L1 cache."""
    if SM:
        tl.inline_asm_elementwise("prefetch.global.L1 [$1];", "=r,l", [pointers], tl.int32, False, 1)


@triton.jit
def gdc_launch_dependents(SM: tl.constexpr):
    """Let the next kernel start before this one ends, if it was launched with `launch_pdl=True`."""
    if SM >= 90:
        tl.inline_asm_elementwise("griddepcontrol.launch_dependents; // $0", "=r", [], tl.int32, False, 1)


@triton.jit
def gdc_wait(SM: tl.constexpr):
    """Wait until the previous kernel has ended and its writes are visible."""
    if SM >= 90:
        tl.inline_asm_elementwise("griddepcontrol.wait; // $0", "=r", [], tl.int32, False, 1)
