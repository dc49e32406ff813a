"""Finds a shape's row in a table: the exact one through a dict, and the nearest ones through k-d trees."""

import functools
import heapq
import math
import operator
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

from tuner_kernels.runtime.table_file import Row, shape_key
from tuner_kernels.template import Shape

# The nearest-shape fallback uses a row only if each size is within this factor of the row's,
MAX_FACTOR = 4
# and the Euclidean distance between the log2 of the sizes is at most this.
_MAX_LOG2_DISTANCE = 3.0
# Rows for smaller shapes count as this much further away, since on a larger shape their tiles can need another wave.
_SMALLER_ROW_PENALTY = 4

# Distances are rounded to this many digits, so that equal ratios of sizes tie.
_DIGITS = 9
_TOLERANCE = 10**-_DIGITS
_MAX_LOG2_GAP = math.log2(MAX_FACTOR) + _TOLERANCE
_LEAF_ROWS = 8
# Each of this many configs has a bit in the nodes' masks. Any others share bit 0, and are never skipped.
_MASKED_CONFIGS = 2048

_Point: TypeAlias = tuple[float, ...]  # the log2 of a shape's sizes
_Entry: TypeAlias = tuple[_Point, int, int, Row]  # the point, the row's place in the table, and its config's bit


class _Node(NamedTuple):
    """A node of a k-d tree, with the box around its points. It has two children, or else entries."""

    low: _Point
    high: _Point
    configs: int  # a mask of the configs of all the rows in the box
    children: Sequence["_Node"]
    entries: Sequence[_Entry]


class RowIndex:
    """One kernel's table rows for one device, indexed for exact and nearest-shape lookup.

    A row is compatible with a shape if they differ only in the row's size keys, which `size_keys(row)` gives.
    """

    def __init__(self, rows: Iterable[tuple[Shape, Row]], size_keys: Callable[[Row], Sequence[str]]) -> None:
        self._exact = {shape_key(shape): row for shape, row in rows}
        # Grouped by the keys that may differ, and then by the values of all the other keys.
        groups: dict[tuple[str, ...], dict[Hashable, list[_Entry]]] = defaultdict(lambda: defaultdict(list))
        bits: dict[Hashable, int] = defaultdict(lambda: 2 << len(bits) if len(bits) < _MASKED_CONFIGS else 1)
        for place, (key, row) in enumerate(self._exact.items()):
            shape, sizes = dict(zip(*key, strict=True)), tuple(size_keys(row))
            if point := _log_sizes(shape, sizes):
                groups[sizes][shape_key(shape, without=sizes)].append((point, place, bits[row.knobs_id], row))
        self._trees = {
            sizes: {others: _build_tree(entries) for others, entries in group.items()}
            for sizes, group in groups.items()
        }

    def exact(self, shape: Shape) -> Row | None:
        """Return the row for exactly this shape, if there is one."""
        return self._exact.get(shape_key(shape))

    def rows(self) -> Iterable[Row]:
        """Return the rows that no later one overrides."""
        return self._exact.values()

    def has_compatible_row(self, shape: Shape) -> bool:
        """Return whether any row differs from the shape only in sizes, by however much."""
        return next(self._compatible_trees(shape), None) is not None

    def nearest(self, shape: Shape) -> Iterator[Row]:
        """Yield the compatible rows that are in range, nearest first. A tie goes to the larger shape.

        A row may be skipped if a nearer one had the same config, so that rejecting every config does not take a scan.
        """
        # Rows at the same distance and point come in the order of their trees, and then of the table.
        searches = [_search(tree, wanted, rank) for rank, (wanted, tree) in enumerate(self._compatible_trees(shape))]
        return (found[-1] for found in heapq.merge(*searches))

    def _compatible_trees(self, shape: Shape) -> Iterator[tuple[_Point, _Node]]:
        for sizes, trees in self._trees.items():
            if (tree := trees.get(shape_key(shape, without=sizes))) and (wanted := _log_sizes(shape, sizes)):
                yield wanted, tree


def _log_sizes(shape: Shape, sizes: Sequence[str]) -> _Point | None:
    try:
        point = tuple([math.log2(shape[name]) for name in sizes])
    except (KeyError, TypeError, ValueError):
        return None
    return point if math.isfinite(sum(point)) else None


def _build_tree(entries: list[_Entry]) -> _Node:
    """Split the entries in half along the axis on which they spread most, until few are left."""
    axes = list(zip(*[entry[0] for entry in entries], strict=True))
    low, high = tuple(map(min, axes)), tuple(map(max, axes))
    if len(entries) <= _LEAF_ROWS:
        return _Node(low, high, functools.reduce(operator.or_, [entry[2] for entry in entries]), (), entries)
    axis = max(range(len(axes)), key=lambda each: high[each] - low[each])
    entries.sort(key=lambda entry: entry[0][axis])
    half = len(entries) // 2
    left, right = _build_tree(entries[:half]), _build_tree(entries[half:])
    return _Node(low, high, left.configs | right.configs, (left, right), ())


def _search(tree: _Node, wanted: _Point, rank: int) -> Iterator[tuple[Any, ...]]:
    """Yield a tree's rows that are in range, nearest first, each as a tuple that sorts in that order and ends in it.

    It is a best-first search: a node is opened only when no row that was found is nearer than its box.
    """
    nodes: list[tuple[float, int, _Node]] = [(0.0, id(tree), tree)]
    found: list[tuple[Any, ...]] = []
    unseen = -1
    while nodes or found:
        if found and not (nodes and nodes[0][0] <= found[0][0] + _TOLERANCE):
            nearest = heapq.heappop(found)
            point, bit = nearest[2], nearest[-2]
            if bit & unseen and _in_range(wanted, point):
                unseen = unseen & ~bit | 1
                yield nearest
            continue
        node = heapq.heappop(nodes)[-1]
        if node.configs & unseen and _in_range(wanted, tuple(map(min, map(max, wanted, node.low), node.high))):
            for child in node.children:
                heapq.heappush(nodes, (_distance(wanted, child.low, child.high), id(child), child))
            for point, place, bit, row in node.entries:
                if bit & unseen:
                    distance = round(_distance(wanted, point, point), _DIGITS)
                    heapq.heappush(found, (distance, -sum(point), point, rank, place, bit, row))


def _distance(wanted: _Point, low: _Point, high: _Point) -> float:
    """Return the distance to the nearest point of a box, with the penalty for smaller rows."""
    gaps = [
        a - x if x < a else _SMALLER_ROW_PENALTY * (x - b) if x > b else 0.0
        for x, a, b in zip(wanted, low, high, strict=True)
    ]
    return math.hypot(*gaps)


def _in_range(wanted: _Point, point: _Point) -> bool:
    widest_gap = max(map(abs, map(operator.sub, wanted, point)))
    return widest_gap <= _MAX_LOG2_GAP and round(math.dist(wanted, point), _DIGITS) <= _MAX_LOG2_DISTANCE
