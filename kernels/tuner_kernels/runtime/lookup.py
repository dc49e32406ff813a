"""Chooses the config for each call: the table's row for that exact shape, else the nearest shape's, else the default.

Choices are cached, and count their calls for `stats()` and for the miss log, $TUNER_MISSES.
"""

import atexit
import functools
import json
import math
import os
import threading
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tuner_kernels.hardware import Hardware
from tuner_kernels.runtime import launch_options
from tuner_kernels.runtime import table as tables
from tuner_kernels.runtime.table import Row
from tuner_kernels.template import Config, Shape, Template
from tuner_kernels.version import template_version

# The nearest-shape fallback uses a row only if each size is within this factor of the row's,
MAX_FACTOR = 4
# and the Euclidean distance between the log2 of the sizes is at most this.
_MAX_LOG2_DISTANCE = 3.0
# Rows for smaller shapes count as this much further away, since on a larger shape their tiles can need another wave.
_SMALLER_ROW_PENALTY = 4
# On an H100, a nearby row whose estimated time was over this multiple of the default's was hardly ever faster.
_MAX_COST_RATIO = 1.1

_MAX_CACHED_CHOICES = 16384
_MAX_LOG_BYTES = 8 * 2**20
# What a template may raise on a row that was edited, or is from another version or device.
_BAD_ROW_ERRORS = (ArithmeticError, TypeError, ValueError)

_LogSizes = tuple[float, ...]


class RowIndex:
    """One kernel's table rows for one device, indexed for exact and nearest-shape lookup.

    A row is compatible with a shape if they differ only in the row's size keys, which `size_keys(row)` gives.
    """

    def __init__(self, rows: Iterable[tuple[Shape, Row]], size_keys: Callable[[Row], Sequence[str]]) -> None:
        self._exact = {frozenset(shape.items()): row for shape, row in rows}
        # Grouped by the keys that may differ, and then by the values of all the other keys.
        self._groups: dict[tuple[str, ...], dict[frozenset[Any], list[tuple[_LogSizes, Row]]]] = {}
        for items, row in self._exact.items():
            shape, sizes = dict(items), tuple(size_keys(row))
            if sizes and (point := _log_sizes(shape, sizes)):
                self._groups.setdefault(sizes, defaultdict(list))[_other_items(shape, sizes)].append((point, row))

    def exact(self, shape: Shape) -> Row | None:
        """Return the row for exactly this shape, if there is one."""
        return self._exact.get(frozenset(shape.items()))

    def has_compatible_row(self, shape: Shape) -> bool:
        """Return whether any row differs from the shape only in sizes, by however much."""
        return next(self._compatible_groups(shape), None) is not None

    def nearest(self, shape: Shape) -> Iterator[Row]:
        """Yield the compatible rows that are in range, nearest first. A tie goes to the larger shape."""
        found = [
            (_distance(wanted, point), -sum(point), point, wanted, row)
            for wanted, rows in self._compatible_groups(shape)
            for point, row in rows
            if round(math.dist(wanted, point), 9) <= _MAX_LOG2_DISTANCE
        ]
        for *_, point, wanted, row in sorted(found, key=lambda entry: entry[:3]):
            if all(abs(a - b) <= math.log2(MAX_FACTOR) + 1e-9 for a, b in zip(wanted, point, strict=True)):
                yield row

    def _compatible_groups(self, shape: Shape) -> Iterator[tuple[_LogSizes, list[tuple[_LogSizes, Row]]]]:
        for sizes, groups in self._groups.items():
            if (rows := groups.get(_other_items(shape, sizes))) and (wanted := _log_sizes(shape, sizes)):
                yield wanted, rows


def _distance(wanted: _LogSizes, point: _LogSizes) -> float:
    gaps = (max(b - a, _SMALLER_ROW_PENALTY * (a - b)) for a, b in zip(wanted, point, strict=True))
    return round(math.hypot(*gaps), 9)


def _other_items(shape: Shape, sizes: Sequence[str]) -> frozenset[Any]:
    return frozenset(item for item in shape.items() if item[0] not in sizes)


def _log_sizes(shape: Shape, sizes: Sequence[str]) -> _LogSizes | None:
    try:
        return tuple(math.log2(shape[name]) for name in sizes)
    except (KeyError, TypeError, ValueError):
        return None


@dataclass(slots=True)
class Choice:
    """The cached config for one kernel, shape and device, with a count of the calls that used it."""

    kernel: str
    shape: Shape
    hardware: Hardware  # the cache key holds its id, which must not be reused while the choice is cached
    config: Config
    served: str  # "exact", "near", or why the default runs: "out of range", "illegal", "unsuited" or "no row"
    log_path: str | None
    calls: int = 0
    flushed_calls: int = 0
    # It doubles at each flush, so a process that is killed has logged over half of its calls.
    next_flush: float = math.inf


choices: dict[Hashable, Choice] = {}
indexes: dict[Hashable, RowIndex] = {}
_totals: Counter[str] = Counter()
_failed_logs: set[str] = set()
_lock = threading.RLock()


def use_table(path: str | os.PathLike[str], *, aliases: Mapping[str, str] | None = None) -> None:
    """Make the ops take their configs from this table. Its rows override those of $TUNER_TABLES and earlier calls.

    `aliases` maps the name of a device here to the name of another, whose rows it may then use.
    """
    with _lock:
        tables.add(path, aliases or {})
        _clear_choices()


def stats() -> dict[str, int]:
    """Return how many calls in this process ran an `exact` row, a `near` row, or the `default` config."""
    _flush_all()
    return {name: _totals[name] for name in ("exact", "near", "default")}


def config_for(template: Template, shape: Shape, hardware: Hardware) -> Config:
    """Return the config to run a shape with, and count the call. A template's shapes must all have one key order."""
    key = (template, id(hardware), *shape.values())
    choice = choices.get(key) or _choose_for_template(template, key, shape, hardware)
    choice.calls += 1
    if choice.calls >= choice.next_flush:
        flush_calls(choice)
    return choice.config


def choose(
    key: Hashable,
    kernel: str,
    shape: Shape,
    hardware: Hardware,
    *,
    index: Callable[[], RowIndex],
    default: Config,
    legal_config: Callable[[Row], Config | None],
    passes_cost_check: Callable[[Row, Config], bool] = lambda row, config: True,
) -> Choice:
    """Choose a shape's config, and cache the choice under `key`.

    `legal_config` turns a row into a full config, or None if it cannot run. Only a nearby row needs the cost check.
    """
    with _lock:
        served, config = _find_config(index(), shape, legal_config, passes_cost_check)
        log_path = None if served == "exact" else os.environ.get("TUNER_MISSES") or None
        next_flush = 1 if log_path else math.inf
        choice = Choice(kernel, dict(shape), hardware, config or default, served, log_path, next_flush=next_flush)
        if len(choices) >= _MAX_CACHED_CHOICES:
            flush_calls(choices.pop(next(iter(choices))))
        return choices.setdefault(key, choice)


def flush_calls(choice: Choice) -> None:
    """Add a choice's calls since the last flush to the totals and to the miss log."""
    with _lock:
        calls = choice.calls - choice.flushed_calls
        choice.flushed_calls += calls
        _totals[choice.served if choice.served in ("exact", "near") else "default"] += calls
        if choice.log_path and calls:
            choice.next_flush = 2 * choice.flushed_calls
            log_miss(choice.log_path, choice.kernel, choice.shape, calls, choice.served)


def log_miss(path: str, kernel: str, shape: Shape, count: int, served: str) -> None:
    """Append an untuned shape to the miss log, a JSON Lines file that `tuner search --shapes` reads.

    If that fails it warns once and stops logging, because a log must not stop a server.
    """
    if path in _failed_logs:
        return
    line = json.dumps({"kernel": kernel, "shape": shape, "count": count, "served": served}, default=str)
    try:
        # One unbuffered write in append mode, so that many processes can share the file.
        with open(os.path.expanduser(path), "ab", buffering=0) as file:
            if os.fstat(file.fileno()).st_size > _MAX_LOG_BYTES:
                raise OSError(f"it is over {_MAX_LOG_BYTES // 2**20} MiB")
            file.write(f"{line}\n".encode())
    except OSError as error:
        _failed_logs.add(path)
        warnings.warn(f"Untuned shapes are not logged to {path} ({error}): change TUNER_MISSES.", stacklevel=2)


def forget() -> None:
    """Drop all tables, choices and counts, as if the process had just started."""
    _clear_choices()
    _totals.clear()
    tables.forget()


def _find_config(
    index: RowIndex,
    shape: Shape,
    legal_config: Callable[[Row], Config | None],
    passes_cost_check: Callable[[Row, Config], bool],
) -> tuple[str, Config | None]:
    """Return the value for `Choice.served`, and the table's config or None."""
    if (row := index.exact(shape)) and (config := legal_config(row)):
        return "exact", config
    reason = "illegal" if row else "out of range" if index.has_compatible_row(shape) else "no row"
    for row in index.nearest(shape):
        if config := legal_config(row):
            # Only the nearest legal row is checked. Further ones seldom pass, and there may be thousands.
            return ("near", config) if passes_cost_check(row, config) else ("unsuited", None)
        reason = "illegal"
    return reason, None


def _choose_for_template(template: Template, key: Hashable, shape: Shape, hardware: Hardware) -> Choice:
    default = template.default_for(shape, hardware)

    def legal_config(row: Row) -> Config | None:
        try:
            config = default | launch_options.normalize(row.knobs, hardware)
            return config if config.keys() == default.keys() and template.allows(config, shape, hardware) else None
        except _BAD_ROW_ERRORS:
            return None

    def passes_cost_check(row: Row, config: Config) -> bool:
        """Reject a config that the cost model expects to be slower than the default, as when it leaves cores idle."""
        # The interpreter's rates are only nominal.
        if not (cost := template.cost) or hardware.backend == "cpu":
            return True
        try:
            ratio = cost(config, shape, hardware) / cost(default, shape, hardware)
            if ratio <= _MAX_COST_RATIO:
                return True
            # Calibrate the cost model on the shape where this config was measured fastest.
            tuned = shape | row.shape
            model_error = cost(config, tuned, hardware) / cost(template.default_for(tuned, hardware), tuned, hardware)
            return ratio <= _MAX_COST_RATIO * model_error
        except _BAD_ROW_ERRORS:
            return False

    return choose(
        key,
        template.name,
        shape,
        hardware,
        index=functools.partial(_index_for, template, hardware),
        default=default,
        legal_config=legal_config,
        passes_cost_check=passes_cost_check,
    )


def _index_for(template: Template, hardware: Hardware) -> RowIndex:
    if (key := (template, hardware.name)) not in indexes:
        # A row that was exported before a shape key existed has that key's default.
        defaults = {name: k.default for name, k in template.keys.items() if k.default is not None and not k.sample}
        found = tables.rows_for(template.name, hardware.name, template_version(template, hardware.backend))
        rows = ((defaults | row.shape, row) for _, rows in found for row in rows)
        # A built-in kernel is correct wherever its config is legal, so even an unchecked row serves nearby shapes.
        sizes = template.sizes
        indexes[key] = RowIndex(rows, lambda row: sizes if row.near is None else row.near)
    return indexes[key]


def _flush_all() -> None:
    with _lock:
        for choice in choices.values():
            flush_calls(choice)


def _clear_choices() -> None:
    _flush_all()
    choices.clear()
    indexes.clear()


def _before_fork() -> None:
    # Without this, both processes would log the calls so far, or the child could inherit a held lock.
    _lock.acquire()
    _flush_all()


atexit.register(_flush_all)
os.register_at_fork(before=_before_fork, after_in_parent=_lock.release, after_in_child=_lock.release)
