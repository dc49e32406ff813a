"""The main loop of attention's backward pass, which both of its kernels run.

A program keeps one tile of rows, and loops over tiles of columns. For dQ the rows are queries and the columns are keys.
For dK and dV it is the reverse, so the scores come out transposed, and feed the next products from registers.

Names that the functions share:

- `acc` is (dQ,) or (dK, dV). dQ and dK lack the softmax scale.
- `work` is (rows, columns, stats, mask, scale, alibi, tags, atomic). An option that is off is (0,), because
  Intel's Triton 3.3 cannot pass None in its place. So `len` tells at compile time which options are on.
  - `rows` is the tiles (Q, dO) or (K, V), and `columns` is views of the other two, and then their length.
  - `stats` is each query's log-sum-exp in base 2, and its delta: values if the queries are rows, or else for each
    (pointer,) or (TMA descriptor, b, h, first column).
  - `mask` is for `apply_mask`, and `scale` is (scale,) or (scale, softcap).
  - `alibi` is (the slope in base 2, the column at which each row's bias is 0).
  - `tags` is (each row's index, its tag, a pointer to the columns' tags).
  - `atomic` is (view of dQ in fp32, K transposed), for a dK and dV loop that also adds its share of dQ.
- `inner` is the range of columns that every row sees.
- MASK_TILES says which tiles are masked: "none", "all", "edges" (those outside `inner`), or "tail" (all, and the
  columns past the last are zeroed).
"""

import triton
import triton.language as tl

from tuner_kernels.attention.kernels.core import apply_mask
from tuner_kernels.attention.kernels.segment import tag_range
from tuner_kernels.common.math import INTERPRETED, LOG2_E, dot, tanh
from tuner_kernels.common.tiles import load_tile

# How many column tiles' summaries are read at once.
_SCAN_TILES = tl.constexpr(128)
# The kinds of column tile: the tags hide all of it, some of it, or none of it.
_EMPTY, _PARTIAL, _FULL = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)


@triton.jit
def _apply_masks(x, start, count, mask, tags, ROWS_ARE_KEYS: tl.constexpr):
    """Set the entries that the tags or the window hide to -inf."""
    if len(tags) == 3:
        c = start + tl.arange(0, x.shape[1])
        row_tags, column_tags = tags[1][:, None], tl.load(tags[2] + c, c < count, 0)[None, :]
        if ROWS_ARE_KEYS:
            wildcard = row_tags == 0
        else:
            wildcard = column_tags == 0
        x = tl.where(wildcard | (row_tags == column_tags) | (tags[0][:, None] == c[None, :]), x, float("-inf"))
    return apply_mask(x, start, mask)


@triton.jit
def _atomic_add_tile(view, row, tile, LOADS: tl.constexpr):
    """Add a tile to a view's rows from `row` on. Any style but "tma" needs a view in the "pointers" style."""
    R: tl.constexpr = tile.shape[0]
    C: tl.constexpr = tile.shape[1]
    if LOADS == "tma":
        descriptor, b, h, first = view
        if INTERPRETED:
            # The interpreter has no TMA reduction, and runs one program at a time.
            descriptor.store([b, h, first + row, 0], descriptor.load([b, h, first + row, 0]) + tile.reshape(1, 1, R, C))
        else:
            descriptor.atomic_add([b, h, first + row, 0], tile.reshape(1, 1, R, C))
    else:
        base, pitch, rows, cols = view
        r, c = row + tl.arange(0, R)[:, None], tl.arange(0, C)[None, :]
        tl.atomic_add(base + r.to(tl.int64) * pitch + c, tile, (r < rows) & (c < cols), sem="relaxed")


@triton.jit
def _statistic(source, start, count, BLOCK: tl.constexpr, ROWS_ARE_KEYS: tl.constexpr, MASK_TILES: tl.constexpr):
    """Return one value for each query of a tile, as a row or a column. Queries past the last get 0."""
    c = start + tl.arange(0, BLOCK)
    if not ROWS_ARE_KEYS:
        values = source[:, None]
    elif len(source) == 4:
        descriptor, b, h, first = source
        values = descriptor.load([b, h, 0, first + start]).reshape(BLOCK)
        if MASK_TILES == "tail":
            values = tl.where(c < count, values, 0.0)
        values = values[None, :]
    elif MASK_TILES == "none":
        values = tl.load(source[0] + c)[None, :]
    else:
        values = tl.load(source[0] + c, c < count, 0.0)[None, :]
    return values


@triton.jit
def _untransposed(tile, view, start, count, LOADS: tl.constexpr):
    """Return a tile that one product has read transposed, for a product that reads it as it is."""
    if LOADS == "descriptors":
        # Intel's compiler makes a transposing block load only of a load that has no other use. The minimum changes no
        # value, and keeps it from merging this load with the first.
        tile = load_tile(view, tl.minimum(start, count), 0, tile.shape[0], tile.shape[1], LOADS, MASK_ROWS=True)
    return tile


@triton.jit
def _add_tile(acc, work, start, inner, BLOCK: tl.constexpr, LOADS: tl.constexpr, MASK_TILES: tl.constexpr):
    """Add the share of the column tile at `start` to the gradients."""
    rows, columns, stats, mask, scale, alibi, tags, atomic = work
    ROWS_ARE_KEYS: tl.constexpr = len(acc) == 2
    c, count = start + tl.arange(0, BLOCK), columns[2]
    q_or_k = load_tile(columns[0], start, 0, BLOCK, rows[0].shape[1], LOADS, MASK_ROWS=MASK_TILES != "none")
    do_or_v = load_tile(columns[1], start, 0, BLOCK, rows[1].shape[1], LOADS, MASK_ROWS=MASK_TILES != "none")
    if MASK_TILES == "tail":
        # Memory past the sequence may hold NaN, and 0 * NaN is NaN.
        q_or_k = tl.where(c[:, None] < count, q_or_k, tl.zeros_like(q_or_k))
        do_or_v = tl.where(c[:, None] < count, do_or_v, tl.zeros_like(do_or_v))

    zeros = tl.zeros((rows[0].shape[0], BLOCK), tl.float32)
    s = dot(rows[0], tl.trans(q_or_k), zeros, "ieee")
    dp = dot(rows[1], tl.trans(do_or_v), zeros, "ieee")
    # Loaded this late, the statistics take no registers during the products.
    lse = _statistic(stats[0], start, count, BLOCK, ROWS_ARE_KEYS, MASK_TILES)
    if len(scale) == 2:
        s = tanh(s * (scale[0] / scale[1]))
        log_p = s * (scale[1] * LOG2_E) - lse
    else:
        log_p = s * (scale[0] * LOG2_E) - lse
    if len(alibi) == 2:
        log_p -= alibi[0] * tl.abs(alibi[1][:, None] - c[None, :]).to(tl.float32)
    if MASK_TILES == "edges":
        if (start < inner[0]) | (start >= inner[1]):
            log_p = _apply_masks(log_p, start, count, mask, tags, ROWS_ARE_KEYS)
    elif MASK_TILES != "none":
        log_p = _apply_masks(log_p, start, count, mask, tags, ROWS_ARE_KEYS)
    p = tl.exp2(log_p)
    ds = p * (dp - _statistic(stats[1], start, count, BLOCK, ROWS_ARE_KEYS, MASK_TILES))
    if len(scale) == 2:
        ds *= 1.0 - s * s
    ds = ds.to(q_or_k.dtype)

    if ROWS_ARE_KEYS:
        dv = dot(p.to(do_or_v.dtype), _untransposed(do_or_v, columns[1], start, count, LOADS), acc[1], "ieee")
        acc = (dot(ds, _untransposed(q_or_k, columns[0], start, count, LOADS), acc[0], "ieee"), dv)
    else:
        acc = (dot(ds, _untransposed(q_or_k, columns[0], start, count, LOADS), acc[0], "ieee"),)
    if len(atomic) == 2:
        # Computed last and transposed, dQ reads both operands from shared memory, and needs the fewest registers.
        dq = tl.trans(dot(atomic[1], ds, tl.zeros((rows[0].shape[1], BLOCK), tl.float32), "ieee"))
        if MASK_TILES == "tail":
            # These rows are the next sequence's, which a NaN in this one's keys must not reach.
            dq = tl.where(c[:, None] < count, dq, 0.0)
        _atomic_add_tile(atomic[0], start, dq, LOADS)
    return acc


@triton.jit
def _add_tiles(acc, work, lo, hi, inner, BLOCK: tl.constexpr, LOADS: tl.constexpr, MASK_TILES: tl.constexpr):
    """Add the column tiles from lo to hi. With MASK_TILES "all", it leaves out `inner`, which must lie between them."""
    if MASK_TILES == "all":
        hi -= inner[1] - inner[0]
    if LOADS == "tma" and len(acc) == 2:
        # On Hopper, addresses that are hoisted out of this loop spill. Intel's Triton 3.3 lacks the option.
        for at in tl.range(lo, hi, BLOCK, disable_licm=True):
            acc = _add_tile(acc, work, _tile_start(at, inner, BLOCK, MASK_TILES), inner, BLOCK, LOADS, MASK_TILES)
    else:
        for at in range(lo, hi, BLOCK):
            acc = _add_tile(acc, work, _tile_start(at, inner, BLOCK, MASK_TILES), inner, BLOCK, LOADS, MASK_TILES)
    return acc


@triton.jit
def _tile_start(at, inner, BLOCK: tl.constexpr, MASK_TILES: tl.constexpr):
    if MASK_TILES == "all":
        at = tl.where(at < inner[0], at, at + inner[1] - inner[0])
    return tl.multiple_of(at, BLOCK)


@triton.jit
def _add_range(acc, work, lo, hi, inner, BLOCK: tl.constexpr, LOADS: tl.constexpr, PEEL: tl.constexpr):
    """Add the column tiles from lo to hi."""
    if PEEL:
        # The masked tiles of both edges share a loop of their own, so that the main loop has no mask.
        inner_lo = tl.maximum(inner[0], lo)
        inner = (inner_lo, tl.maximum(tl.minimum(inner[1], hi) // BLOCK * BLOCK, inner_lo))
        acc = _add_tiles(acc, work, lo, hi, inner, BLOCK, LOADS, "all")
        acc = _add_tiles(acc, work, inner[0], inner[1], inner, BLOCK, LOADS, "none")
    else:
        acc = _add_tiles(acc, work, lo, hi, inner, BLOCK, LOADS, "edges")
    return acc


@triton.jit
def summarize_tags(tags, first_row, Summary):
    """Return what `accumulate` needs to skip tiles. Summary is of the columns' tags, from `tag_summary_kernel`."""
    least, greatest = tag_range(tags.to(tl.int64), tags != 0)
    has_zero = tl.sum((tags == 0).to(tl.int32)) > 0
    return Summary, least, greatest, has_zero, first_row, first_row + tags.shape[0]


@triton.jit
def _next_run(summary, lo, hi, BLOCK: tl.constexpr, ROWS_ARE_KEYS: tl.constexpr):
    """Return the kind of the column tile at lo, and the end of the run of tiles of that kind."""
    Summary, row_least, row_greatest, rows_have_zero, first_row, end_row = summary
    t = tl.arange(0, _SCAN_TILES)
    start = lo + t * BLOCK
    entry = Summary + 3 * (lo // BLOCK + t)
    least, greatest = tl.load(entry, start < hi, 0), tl.load(entry + 1, start < hi, 0)
    has_zero = tl.load(entry + 2, start < hi, 0) < BLOCK
    if ROWS_ARE_KEYS:
        only_wildcards, some_wildcard, untagged_query = row_least > row_greatest, rows_have_zero, has_zero
    else:
        only_wildcards, some_wildcard, untagged_query = least > greatest, has_zero, rows_have_zero
    one_tag = (least == greatest) & (least == row_least) & (least == row_greatest) & ~untagged_query
    off_diagonal = (start + BLOCK <= first_row) | (start >= end_row)
    disjoint = ((greatest < row_least) | (least > row_greatest)) & ~some_wildcard & off_diagonal
    kinds = tl.where(only_wildcards | one_tag, _FULL, tl.where(disjoint, _EMPTY, _PARTIAL))
    kind = tl.sum(tl.where(t == 0, kinds, 0))
    return kind, tl.minimum(lo + BLOCK * tl.min(tl.where(kinds == kind, _SCAN_TILES, t)), hi)


@triton.jit
def accumulate(
    acc,
    work,
    first_row_sees,  # a range of columns
    last_row_sees,
    summary,  # from `summarize_tags`, or (0,)
    BLOCK: tl.constexpr,
    LOADS: tl.constexpr,
    PEEL: tl.constexpr,
    READS_PAST_END: tl.constexpr,  # past the last column, the views read other memory and not zeros
):
    """Add the share of every column that the rows see to the gradients."""
    lo, hi = first_row_sees[0] // BLOCK * BLOCK, last_row_sees[1]
    inner_lo, inner_hi = tl.cdiv(last_row_sees[0], BLOCK) * BLOCK, first_row_sees[1] // BLOCK * BLOCK
    columns, stop = work[1], hi
    if READS_PAST_END:
        stop = tl.minimum(hi, columns[2] // BLOCK * BLOCK)

    if len(summary) == 1:
        acc = _add_range(acc, work, lo, stop, (inner_lo, inner_hi), BLOCK, LOADS, PEEL)
    else:
        # Inside a `while`, Intel's compiler would not turn a load and its transpose into one block load.
        end = lo
        for run in range(lo, stop, BLOCK):
            if run == end:
                kind, end = _next_run(summary, run, stop, BLOCK, len(acc) == 2)
                inner = (inner_lo, tl.where(kind == _FULL, inner_hi, 0))
                acc = _add_range(acc, work, run, tl.where(kind == _EMPTY, run, end), inner, BLOCK, LOADS, PEEL)
    if READS_PAST_END:
        if (lo <= stop) & (stop < hi):
            acc = _add_tile(acc, work, stop, (inner_lo, inner_hi), BLOCK, LOADS, "tail")
    return acc
