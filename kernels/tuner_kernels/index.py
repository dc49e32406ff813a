"""One kernel's rows on one device, found by shape or by distance."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from tuner_kernels.table_file import Row
from tuner_kernels.template import Shape

# A row is lent to shapes with each size within this factor of its own, and within this many doublings in all.
MOST_FACTOR = 4
_MOST_DISTANCE = 3.0
# A row's tiles fill the device at its own size. On a larger shape they spill into another wave, which loses more.
_SMALLER_ROW = 4

_Place = tuple[float, ...]


class Index:
    def __init__(self, rows: Iterable[tuple[Shape, Row]], sizes_of: Callable[[Row], Sequence[str]]) -> None:
        """Each row comes with its full key. `sizes_of` gives the keys along which it may be lent."""
        self._exact = {frozenset(shape.items()): row for shape, row in rows}
        # By the keys that may differ, and then by the values of all the others.
        self._groups: dict[tuple[str, ...], dict[frozenset[Any], list[tuple[_Place, Row]]]] = {}
        for items, row in self._exact.items():
            shape, sizes = dict(items), tuple(sizes_of(row))
            if sizes and (place := _place(shape, sizes)):
                self._groups.setdefault(sizes, defaultdict(list))[_others(shape, sizes)].append((place, row))

    def exact(self, shape: Shape) -> Row | None:
        return self._exact.get(frozenset(shape.items()))

    def has_kin(self, shape: Shape) -> bool:
        """Whether a row differs from the shape only in sizes, however much."""
        return next(self._kin(shape), None) is not None

    def near(self, shape: Shape) -> Iterator[Row]:
        """Nearest first, where a smaller row counts as further. Of two as near, the larger."""
        found = [
            (_distance(here, there), -sum(there), there, here, row)
            for here, rows in self._kin(shape)
            for there, row in rows
            if round(math.dist(here, there), 9) <= _MOST_DISTANCE
        ]
        for *_, there, here, row in sorted(found, key=lambda entry: entry[:3]):
            if all(abs(a - b) <= math.log2(MOST_FACTOR) + 1e-9 for a, b in zip(here, there, strict=True)):
                yield row

    def _kin(self, shape: Shape) -> Iterator[tuple[_Place, list[tuple[_Place, Row]]]]:
        for sizes, groups in self._groups.items():
            if (rows := groups.get(_others(shape, sizes))) and (here := _place(shape, sizes)):
                yield here, rows


def _distance(here: _Place, there: _Place) -> float:
    return round(math.hypot(*(max(b - a, _SMALLER_ROW * (a - b)) for a, b in zip(here, there, strict=True))), 9)


def _others(shape: Shape, sizes: Sequence[str]) -> frozenset[Any]:
    return frozenset(item for item in shape.items() if item[0] not in sizes)


def _place(shape: Shape, sizes: Sequence[str]) -> _Place | None:
    try:
        return tuple(math.log2(shape[name]) for name in sizes)
    except (KeyError, TypeError, ValueError):
        return None
