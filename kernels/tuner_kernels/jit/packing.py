"""Finds tiles in packed sequences, with no table made on the host.

Sequence b's tiles of T rows are numbered from cu[b] // T + b. That leaves room for all of them, and at most one number
in each sequence unused, however skewed the lengths are.
"""

import triton
import triton.language as tl


@triton.jit
def first_tile(Cu, b, T: tl.constexpr):
    return tl.load(Cu + b) // T + b


@triton.jit
def sequence_of(Cu, seqs, tile, T: tl.constexpr):
    lo, hi = tile * 0, tile * 0 + seqs
    while hi - lo > 1:
        middle = (lo + hi) // 2
        reached = first_tile(Cu, middle, T) <= tile
        lo, hi = tl.where(reached, middle, lo), tl.where(reached, hi, middle)
    return lo


@triton.jit
def place(Cu, seqs, heads, T: tl.constexpr, LAST_FIRST: tl.constexpr):
    """This program's sequence, head and first row. One head's tiles run together, since they share keys."""
    b = sequence_of(Cu, seqs, tl.program_id(0) // heads, T)
    base = first_tile(Cu, b, T)
    tiles = first_tile(Cu, b + 1, T) - base
    index = tl.program_id(0) - base * heads
    h, tile = index // tiles, index % tiles
    if LAST_FIRST:
        tile = tiles - 1 - tile
    # Programs before the first sequence or past the last get a row that no sequence has.
    return b, h, tl.where((index >= 0) & (h < heads), tile * T, 2**31 - 1)


@triton.jit
def extent(Cu, Used, b):
    """Where sequence b starts, and its length."""
    start = b * 0
    if Cu is not None:
        start = tl.load(Cu + b)
    if Used is None:
        length = tl.load(Cu + b + 1) - start
    else:
        length = tl.load(Used + b)
    return start, length
