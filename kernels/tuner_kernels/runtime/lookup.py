"""Chooses each call's config: the exact row, else the nearest if it suits, else the default. It keeps count."""

import atexit
import functools
import math
import os
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tuner_kernels import misses
from tuner_kernels.hardware import Hardware
from tuner_kernels.runtime import launch_options
from tuner_kernels.runtime import table as tables
from tuner_kernels.runtime.table import Row
from tuner_kernels.template import Config, Shape, Template
from tuner_kernels.version import template_version

# A row is lent to shapes with each size within this factor of its own, and within this many doublings in all.
MAX_FACTOR = 4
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
            if all(abs(a - b) <= math.log2(MAX_FACTOR) + 1e-9 for a, b in zip(here, there, strict=True)):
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


_CHOICES_KEPT = 16384
# On an H100, borrowed configs that the cost models put past this were hardly ever faster than the default.
_MOST_SLOWDOWN = 1.1
# What a row raises that is from another version or device, or edited, with values that mean nothing here.
_MEANINGLESS = (ArithmeticError, TypeError, ValueError)


@dataclass(slots=True)
class Choice:
    kernel: str
    shape: Shape
    hardware: Hardware  # held, so that its id is not reused while the choice is cached
    config: Config
    served: str  # "exact", "near", or why the default runs: "out of range", "illegal", "unsuited" or "no row"
    log: str | None
    count: int = 0
    counted: int = 0
    # The count at which it is next logged. It doubles, so a killed process has logged over half of its calls.
    due: float = math.inf


choices: dict[Hashable, Choice] = {}
indexes: dict[Hashable, Index] = {}
_totals: Counter[str] = Counter()
_lock = threading.RLock()


def use_table(path: str | os.PathLike[str], *, aliases: Mapping[str, str] | None = None) -> None:
    """Run the ops from this table. It overrides $TUNER_TABLES and earlier calls, row by row.

    `aliases` maps the name of a device here to the name of one whose rows it may use.
    """
    with _lock:
        tables.add(path, aliases or {})
        _drop_choices()


def stats() -> dict[str, int]:
    """How many calls in this process ran an `exact` row, a `near` one, or the `default` config."""
    _settle_all()
    return {name: _totals[name] for name in ("exact", "near", "default")}


def config_for(template: Template, shape: Shape, hardware: Hardware) -> Config:
    """A template's shapes must all list their keys in one order."""
    key = (template, id(hardware), *shape.values())
    choice = choices.get(key) or _choose_for(template, key, shape, hardware)
    choice.count += 1
    if choice.count >= choice.due:
        settle(choice)
    return choice.config


def choose(
    key: Hashable, kernel: str, shape: Shape, hardware: Hardware, index: Callable[[], Index], default: Config,
    usable: Callable[[Row], Config | None], suits: Callable[[Row, Config], bool] = lambda *_: True,
) -> Choice:  # fmt: skip
    """Makes the choice, and keeps it under `key`."""
    with _lock:
        served, config = _served(index(), shape, usable, suits)
        log = None if served == "exact" else misses.wanted()
        choice = Choice(kernel, dict(shape), hardware, config or default, served, log, due=1 if log else math.inf)
        if len(choices) >= _CHOICES_KEPT:
            settle(choices.pop(next(iter(choices))))
        return choices.setdefault(key, choice)


def settle(choice: Choice) -> None:
    """Adds a choice's latest calls to the totals and the log."""
    with _lock:
        calls = choice.count - choice.counted
        choice.counted += calls
        _totals[choice.served if choice.served in ("exact", "near") else "default"] += calls
        if choice.log and calls:
            choice.due = 2 * choice.counted
            misses.append(choice.log, choice.kernel, choice.shape, calls, choice.served)


def forget() -> None:
    """Back to how the process started."""
    _drop_choices()
    _totals.clear()
    tables.forget()


def _served(
    index: Index, shape: Shape, usable: Callable[[Row], Config | None], suits: Callable[[Row, Config], bool]
) -> tuple[str, Config | None]:
    if (row := index.exact(shape)) and (config := usable(row)):
        return "exact", config
    reason = "illegal" if row else "out of range" if index.has_kin(shape) else "no row"
    for row in index.near(shape):
        if config := usable(row):
            # Further rows seldom suit better, and judging thousands would stall the call.
            return ("near", config) if suits(row, config) else ("unsuited", None)
        reason = "illegal"
    return reason, None


def _choose_for(template: Template, key: Hashable, shape: Shape, hardware: Hardware) -> Choice:
    default = template.default_for(shape, hardware)

    def usable(row: Row) -> Config | None:
        try:
            config = default | launch_options.normalize(row.knobs, hardware)
            return config if config.keys() == default.keys() and template.allows(config, shape, hardware) else None
        except _MEANINGLESS:
            return None

    def suits(row: Row, config: Config) -> bool:
        """Not if its tiles or splits would leave cores idle here, say."""
        # The interpreter's rates are nominal.
        if not (cost := template.cost) or hardware.backend == "cpu":
            return True
        home = shape | row.shape
        try:
            here = cost(config, shape, hardware) / cost(default, shape, hardware)
            if here <= _MOST_SLOWDOWN:
                return True
            # The row won on its own shape, so what the model holds against it there is the model's error.
            error = cost(config, home, hardware) / cost(template.default_for(home, hardware), home, hardware)
            return here <= _MOST_SLOWDOWN * error
        except _MEANINGLESS:
            return False

    index = functools.partial(_index, template, hardware)
    return choose(key, template.name, shape, hardware, index, default, usable, suits)


def _index(template: Template, hardware: Hardware) -> Index:
    if (key := (template, hardware.name)) not in indexes:
        # A row from before a key was added means that key's default.
        implied = {name: k.default for name, k in template.keys.items() if k.default is not None and not k.sample}
        found = tables.rows_for(template.name, hardware.name, template_version(template, hardware.backend))
        rows = ((implied | row.shape, row) for _, rows in found for row in rows)
        # Built-in kernels are right on any shape where they are legal, so only a failed check holds a row back.
        sizes = template.sizes
        indexes[key] = Index(rows, lambda row: sizes if row.near is None else row.near)
    return indexes[key]


def _settle_all() -> None:
    with _lock:
        for choice in choices.values():
            settle(choice)


def _drop_choices() -> None:
    _settle_all()
    choices.clear()
    indexes.clear()


def _before_fork() -> None:
    # Otherwise both processes would log the calls so far, or the child would inherit a lock that is held.
    _lock.acquire()
    _settle_all()


atexit.register(_settle_all)
os.register_at_fork(before=_before_fork, after_in_parent=_lock.release, after_in_child=_lock.release)
