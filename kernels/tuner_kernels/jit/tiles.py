"""Tiles of a matrix inside a [batch, head, row, column] tensor, in three load styles.

- "pointers": masked loads, for any alignment.
- "descriptors": 2D descriptors made in the kernel, the form that Intel's block loads want.
- "tma": descriptors made on the host, which cost NVIDIA's kernels nothing to set up.

A paged cache has two styles of its own:

- "paged": pointers, gathered row by row through a page table.
- "paged_descriptors": one descriptor for each tile, which must lie within one page.
"""

import triton
import triton.language as tl


@triton.jit
def _descriptor(base, rows, cols, pitch, R: tl.constexpr, C: tl.constexpr):
    """A 2D descriptor. The host has checked that `cols` and `pitch` are multiples of 16 bytes.

    Intel's compiler uses block loads only where it can prove that, and Triton marks only multiples of 16 elements.
    """
    UNIT: tl.constexpr = 128 // base.dtype.element_ty.primitive_bitwidth
    return tl.make_tensor_descriptor(
        base, [tl.maximum(rows, 1), cols // UNIT * UNIT], [pitch // UNIT * UNIT, 1], [R, C]
    )


@triton.jit
def matrix(X, strides, b, h, first, rows, cols, R: tl.constexpr, C: tl.constexpr, LOADS: tl.constexpr):
    """Rows [first, first + rows) of X[b, h], to be read or written in R x C tiles."""
    if LOADS == "tma":
        view = (X, b, h, first)
    else:
        base = X + tl.cast(b, tl.int64) * strides[0] + tl.cast(h, tl.int64) * strides[1]
        base += tl.cast(first, tl.int64) * strides[2]
        if LOADS == "descriptors":
            view = (_descriptor(base, rows, cols, strides[2], R, C), rows)
        else:
            view = (base, strides[2], rows, cols)
    return view


@triton.jit
def cached(X, strides, Pages, b, h, first, rows, cols, R: tl.constexpr, C: tl.constexpr, LOADS: tl.constexpr, PAGE):
    """As `matrix`, but a paged X is [page, head, slot, column], and Pages points at this sequence's page numbers."""
    if LOADS == "paged" or LOADS == "paged_descriptors":
        view = (X + tl.cast(h, tl.int64) * strides[1], strides[2], rows, cols, Pages, strides[0], first, PAGE)
    else:
        view = matrix(X, strides, b, h, first, rows, cols, R, C, LOADS)
    return view


@triton.jit
def paged_rows(view, j, mask):
    """Where rows j of a paged view start."""
    j += view[6]
    page = tl.load(view[4] + j // view[7], mask, 0)
    return view[0] + page.to(tl.int64) * view[5] + (j % view[7]).to(tl.int64) * view[1]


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
    elif LOADS == "paged_descriptors":
        base, pitch, rows, cols, Pages, page_stride, _, PAGE = view
        page, slot = tl.load(Pages + row // PAGE, row < rows, 0), row % PAGE
        # The descriptor ends with the sequence, so the page's unused slots read as zeros.
        used = tl.minimum(rows - (row - slot), PAGE)
        tile = _descriptor(base + page.to(tl.int64) * page_stride, used, cols, pitch, R, C).load([slot, col])
    elif LOADS == "paged":
        j, c = row + tl.arange(0, R), col + tl.arange(0, C)[None, :]
        tile = tl.load(paged_rows(view, j, j < view[2])[:, None] + c, (j < view[2])[:, None] & (c < view[3]), 0.0)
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
