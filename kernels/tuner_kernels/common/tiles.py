"""Device code that loads and stores tiles, so that one kernel body serves every value of the LOADS knob.

A kernel makes a view of one matrix in a [batch, head, row, column] tensor, and then reads or writes R x C tiles of it.
A view is a tuple whose fields depend on the load style:

- "pointers": masked loads, for any alignment. The view is (base, pitch, rows, cols).
- "descriptors": a 2D tensor descriptor made in the kernel, which Intel's block loads need. (descriptor, rows).
- "tma": a 4D descriptor made on the host, which costs an NVIDIA kernel no set-up. (descriptor, b, h, first row).
- "gathered": pointers to the chosen rows of one tile, for loads only. (each row's pointer, which rows exist, cols).

A paged KV cache has two more styles, whose view is (base, pitch, rows, cols, Pages, page stride, first row, PAGE):

- "paged": pointers, gathered row by row through the page table.
- "paged_descriptors": one descriptor for each tile, which must lie within one page.

operands.py makes the matching kernel arguments on the host.
"""

import triton
import triton.language as tl


@triton.jit
def _mark_aligned(count, X):
    """Return a count of X's elements, which `load_style` has checked is a multiple of 16 bytes."""
    # The rounding changes no value. It proves the alignment to Intel's compiler, which otherwise uses no block loads,
    # and Triton itself marks only multiples of 16 elements.
    UNIT: tl.constexpr = 128 // X.dtype.element_ty.primitive_bitwidth
    return count // UNIT * UNIT


@triton.jit
def _mark_strides_aligned(strides, X):
    """Mark all three strides, since a descriptor's base must be provably aligned as well as its pitch."""
    return _mark_aligned(strides[0], X), _mark_aligned(strides[1], X), _mark_aligned(strides[2], X)


@triton.jit
def _make_descriptor(base, rows, cols, pitch, R: tl.constexpr, C: tl.constexpr):
    """Make a 2D descriptor. `base` and `pitch` must come from strides that are marked as aligned."""
    return tl.make_tensor_descriptor(base, [tl.maximum(rows, 1), _mark_aligned(cols, base)], [pitch, 1], [R, C])


@triton.jit
def matrix_view(X, strides, b, h, first, rows, cols, R: tl.constexpr, C: tl.constexpr, LOADS: tl.constexpr):
    """Return a view of rows [first, first + rows) of X[b, h], to be read or written in R x C tiles."""
    if LOADS == "tma":
        view = (X, b, h, first)
    else:
        if LOADS == "descriptors":
            strides = _mark_strides_aligned(strides, X)
        base = X + tl.cast(b, tl.int64) * strides[0] + tl.cast(h, tl.int64) * strides[1]
        base += tl.cast(first, tl.int64) * strides[2]
        if LOADS == "descriptors":
            view = (_make_descriptor(base, rows, cols, strides[2], R, C), rows)
        else:
            view = (base, strides[2], rows, cols)
    return view


@triton.jit
def gathered_view(X, strides, rows, in_rows, cols):
    """Return a view of a tile whose rows are these rows of the matrix X. Those outside `in_rows` read as zeros."""
    return X + rows.to(tl.int64)[:, None] * strides[2], in_rows[:, None], cols


@triton.jit
def cache_view(X, strides, Pages, b, h, first, rows, cols, R: tl.constexpr, C: tl.constexpr, LOADS: tl.constexpr, PAGE):
    """Return a view of a KV cache, as `matrix_view` does, that may be paged.

    A paged X is [page, head, slot, column], and Pages points at this sequence's page numbers.
    """
    if LOADS == "paged_descriptors":
        strides = _mark_strides_aligned(strides, X)
    if LOADS == "paged" or LOADS == "paged_descriptors":
        view = (X + tl.cast(h, tl.int64) * strides[1], strides[2], rows, cols, Pages, strides[0], first, PAGE)
    else:
        view = matrix_view(X, strides, b, h, first, rows, cols, R, C, LOADS)
    return view


@triton.jit
def _paged_row_pointers(view, j, mask):
    """Return a pointer to the start of each row j of a paged view."""
    base, pitch, _rows, _cols, Pages, page_stride, first, PAGE = view
    j += first
    page = tl.load(Pages + j // PAGE, mask, 0)
    return base + page.to(tl.int64) * page_stride + (j % PAGE).to(tl.int64) * pitch


@triton.jit
def _tile_pointers(view, row, col, R: tl.constexpr, C: tl.constexpr):
    """Return the pointers of the tile at (row, col), and masks of the rows and columns that are in bounds."""
    base, pitch, rows, cols = view
    r, c = tl.arange(0, R)[:, None], tl.arange(0, C)[None, :]
    first_tile = base + (r.to(tl.int64) * pitch + c)
    return first_tile + (tl.cast(row, tl.int64) * pitch + col), r < rows - row, c < cols - col


@triton.jit
def load_tile(view, row, col, R: tl.constexpr, C: tl.constexpr, LOADS: tl.constexpr, MASK_ROWS: tl.constexpr):
    """Load the tile at (row, col), with zeros past the edges. Without MASK_ROWS, all of its rows must exist."""
    if LOADS == "tma":
        descriptor, b, h, first = view
        tile = descriptor.load([b, h, first + row, col]).reshape(R, C)
    elif LOADS == "descriptors":
        tile = view[0].load([row, col])
    elif LOADS == "paged_descriptors":
        base, pitch, rows, cols, Pages, page_stride, _, PAGE = view
        page, slot = tl.load(Pages + row // PAGE, row < rows, 0), row % PAGE
        # The descriptor ends with the sequence, so the page's unused slots read as zeros.
        used = tl.minimum(rows - (row - slot), PAGE)
        tile = _make_descriptor(base + page.to(tl.int64) * page_stride, used, cols, pitch, R, C).load([slot, col])
    elif LOADS == "paged":
        rows, cols = view[2], view[3]
        j, c = row + tl.arange(0, R), col + tl.arange(0, C)[None, :]
        tile = tl.load(_paged_row_pointers(view, j, j < rows)[:, None] + c, (j < rows)[:, None] & (c < cols), 0.0)
    elif LOADS == "gathered":
        starts, in_rows, cols = view
        c = tl.arange(0, C)[None, :]
        tile = tl.load(starts + c + col, in_rows & (c < cols - col), 0.0)
    else:
        pointers, in_rows, in_cols = _tile_pointers(view, row, col, R, C)
        if MASK_ROWS:
            tile = tl.load(pointers, in_rows & in_cols, 0.0)
        else:
            tile = tl.load(pointers, in_cols, 0.0)
    return tile


@triton.jit
def store_tile(view, row, col, tile, LOADS: tl.constexpr):
    """Store a tile at (row, col) in the tensor's dtype, leaving out whatever lies past the edges."""
    R: tl.constexpr = tile.shape[0]
    C: tl.constexpr = tile.shape[1]
    if LOADS == "tma":
        descriptor, b, h, first = view
        descriptor.store([b, h, first + row, col], tile.to(descriptor.dtype).reshape(1, 1, R, C))
    elif LOADS == "descriptors":
        view[0].store([row, col], tile.to(view[0].dtype))
    else:
        pointers, in_rows, in_cols = _tile_pointers(view, row, col, R, C)
        tl.store(pointers, tile.to(pointers.dtype.element_ty), in_rows & in_cols)
