"""A small kernel in a user's style, for the tests of the toolchain and of the stand-ins."""

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["m", "n", "k", "lda", "ldb", "ldc", "first"])
def matmul_kernel(A, B, C, m, n, k, lda, ldb, ldc, first, K_STEP: tl.constexpr, LD_STEP: tl.constexpr):
    """The first 32 x 32 tile of C = A[:, first:] @ B[:, first:].T. The steps divide k, and A's and B's pitches."""
    k, lda, ldb = k // K_STEP * K_STEP, lda // LD_STEP * LD_STEP, ldb // LD_STEP * LD_STEP
    a = tl.make_tensor_descriptor(A, shape=[m, k], strides=[lda, 1], block_shape=[32, 32])
    b = tl.make_tensor_descriptor(B, shape=[n, k], strides=[ldb, 1], block_shape=[32, 32])
    c = tl.make_tensor_descriptor(C, shape=[m, n], strides=[ldc, 1], block_shape=[32, 32])
    acc = tl.zeros(c.block_shape, tl.float32)
    for at in range(first, k, 32):
        x, w = a.load([0, at]), b.load([0, at])
        acc = tl.dot(x, w.T, acc)
    c.store([0, 0], acc.to(c.dtype))


def matmul(a, b, c, **changes):
    """Launches it on a [m, k] and b [n, k]. `changes` replace its arguments."""
    sizes = {"m": len(a), "n": len(b), "k": a.shape[1], "lda": a.stride(0), "ldb": b.stride(0), "ldc": c.stride(0)}
    matmul_kernel[(1,)](a, b, c, **sizes | {"first": 0, "K_STEP": 2, "LD_STEP": 8, "num_warps": 2} | changes)
    return c
