"""Tiles of a matrix inside a [batch, head, row, column] tensor, in three load styles.

- "pointers": masked loads, for any alignment.
- "descriptors": 2D descriptors made in the kernel, the form that Intel's block loads want.
- "tma": descriptors made on the host, which cost NVIDIA's kernels nothing to set up.
"""

import triton
import triton.language as tl


@triton.jit
def matrix(X, strides, b, h, first, rows, cols, R: tl.constexpr, C: tl.constexpr, LOADS: tl.constexpr):
    """Rows [first, first + rows) of X[b, h], to be read or written in R x C tiles."""
    if LOADS == "tma":
        view = (X, b, h, first)
    else:
        base = X + tl.cast(b, tl.int64) * strides[0] + tl.cast(h, tl.int64) * strides[1]
        base += tl.cast(first, tl.int64) * strides[2]
        if LOADS == "descriptors":
            view = (tl.make_tensor_descriptor(base, [rows, cols], [strides[2], 1], [R, C]), rows)
        else:
            view = (base, strides[2], rows, cols)
    return view


@triton.jit
def _address(view, row, col, R: tl.constexpr, C: tl.constexpr):
    r, c = tl.arange(0, R)[:, None], tl.arange(0, C)[None, :]
    first_tile = view[0] + (r.to(tl.int64) * view[1] + c)
    return first_tile + (tl.cast(row, tl.int64) * view[1] + col), r < view[2] - row, c < view[3] - col


@triton.jit
def load(view, row, col, R: tl.constexpr, C: tl.constexpr, LOADS: tl.constexpr, RAGGED: tl.constexpr):
    """The tile at (row, col), zero past the edges. Without RAGGED the caller promises that all its rows exist."""
    if LOADS == "tma":
        tile = view[0].load([view[1], view[2], view[3] + row, col]).reshape(R, C)
    elif LOADS == "descriptors":
        tile = view[0].load([row, col])
    else:
        pointers, in_rows, in_cols = _address(view, row, col, R, C)
        if RAGGED:
            tile = tl.load(pointers, in_rows & in_cols, 0.0)
        else:
            tile = tl.load(pointers, in_cols, 0.0)
    return tile


@triton.jit
def store(view, row, col, tile, LOADS: tl.constexpr):
    R: tl.constexpr = tile.shape[0]
    C: tl.constexpr = tile.shape[1]
    if LOADS == "tma":
        view[0].store([view[1], view[2], view[3] + row, col], tile.to(view[0].dtype).reshape(1, 1, R, C))
    elif LOADS == "descriptors":
        view[0].store([row, col], tile.to(view[0].dtype))
    else:
        pointers, in_rows, in_cols = _address(view, row, col, R, C)
        tl.store(pointers, tile.to(pointers.dtype.element_ty), in_rows & in_cols)
