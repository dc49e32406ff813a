"""Chooses the config for each call: the table's row for that exact shape, else the nearest shape's, else the default.

Choices are cached, and count their calls for `stats()` and for the miss log, $TUNER_MISSES.
"""

import atexit
import functools
import math
import multiprocessing.util
import os
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tuner_kernels.hardware import Hardware
from tuner_kernels.runtime import launch_options, miss_log
from tuner_kernels.runtime import table as tables
from tuner_kernels.runtime.row_index import RowIndex
from tuner_kernels.runtime.table_file import Row
from tuner_kernels.template import Config, Shape, Template
from tuner_kernels.version import knob_rules_of, template_version

# On an H100, a nearby row whose estimated time was over this multiple of the default's was hardly ever faster.
_MAX_COST_RATIO = 1.1

_MAX_CACHED_CHOICES = 16384
# What a template may raise on a row that was edited, or is from another version or device.
_BAD_ROW_ERRORS = (ArithmeticError, TypeError, ValueError)


@dataclass(slots=True)
class Choice:
    """The cached config for one kernel, shape and device, with a count of the calls that used it."""

    kernel: str
    shape: Shape
    hardware: Hardware  # the cache key holds its id, which must not be reused while the choice is cached
    config: Config
    served: str  # "exact", "near", or why the default runs: "out of range", "illegal", "unsuited" or "no row"
    row: Row | None = None  # that the config is from
    misses: miss_log.MissGroup | None = None
    calls: int = 0
    flushed_calls: int = 0
    # When `calls` reaches this, call `flush_calls`.
    next_flush: float = math.inf


choices: dict[Hashable, Choice] = {}
indexes: dict[Hashable, RowIndex] = {}
# Each is called after a table has been added or dropped.
table_listeners: list[Callable[[], None]] = []
# Other modules' caches of what follows from the choices. They are cleared together.
derived_caches: list[dict[Hashable, Any]] = []
# Calls by kernel, by how they were served, and by the items of their row's shape.
_totals: Counter[tuple[str, str, tuple[tuple[str, Any], ...]]] = Counter()
# Held to add or drop choices, indexes and tables. A cached lookup never takes it.
choices_lock = threading.RLock()
# Held briefly to flush a choice's calls. Take it second.
_counts_lock = threading.RLock()


def use_table(path: str | os.PathLike[str], *, aliases: Mapping[str, str] | None = None) -> None:
    """Make ops and pinned kernels take configs from this table. It overrides $TUNER_TABLES and earlier calls.

    `aliases` maps the name of a device here to the name of another, whose rows it may then use.
    """
    table = tables.load(Path(path).expanduser().resolve())
    with choices_lock:
        tables.add(table, aliases or {})
        _tables_changed()


def drop_table(path: str | os.PathLike[str]) -> None:
    """Stop using a table that was given to `use_table`. Do nothing if it is not in use."""
    with choices_lock:
        tables.drop(Path(path).expanduser().resolve())
        _tables_changed()


def stats(by: str | None = None) -> dict[str, Any]:
    """Return how many calls in this process ran an `exact` row, a `near` row, or the `default` config.

    With `by="kernel"`, return those counts under each kernel's name, with `rows`: the `shape` of each row that was hit,
    and its `exact` and `near` counts, the busiest first.
    """
    if by not in (None, "kernel"):
        raise ValueError(f"by is {by!r}: use 'kernel', or leave it out")
    _flush_all()
    overall = dict.fromkeys(("exact", "near", "default"), 0)
    kernels: dict[str, dict[str, Any]] = defaultdict(lambda: dict.fromkeys(overall, 0) | {"rows": {}})
    for (kernel, served, row), calls in _totals.copy().items():
        overall[served] += calls
        kernels[kernel][served] += calls
        if row:
            kernels[kernel]["rows"].setdefault(row, {"shape": dict(row), "exact": 0, "near": 0})[served] += calls
    for counts in kernels.values():
        counts["rows"] = sorted(counts["rows"].values(), key=lambda row: -row["exact"] - row["near"])
    return dict(sorted(kernels.items())) if by else overall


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
    length_keys: Sequence[str] = (),
    called: Shape | None = None,
) -> Choice:
    """Choose a shape's config, and cache the choice under `key`.

    `legal_config` turns a row into a full config, or None if it cannot run. Only a nearby row needs the cost check.
    `called` is the call's own shape, if `shape` is a rounded one. With no key, nothing is cached or logged.
    """
    with choices_lock:
        served, row, config = _find_config(index(), shape, legal_config, passes_cost_check)
        if key is None:
            return Choice(kernel, shape, hardware, config or default, served, row)
        if called:
            shape, served = called, "near" if served == "exact" else served
        with _counts_lock:
            misses = None if served == "exact" else miss_log.group_of(kernel, shape, served, length_keys)
        next_flush = 1 if misses else math.inf
        choice = Choice(kernel, dict(shape), hardware, config or default, served, row, misses, next_flush=next_flush)
        return remember(key, choice)


def remember(key: Hashable, choice: Choice) -> Choice:
    """Cache a choice, unless the key has one, and return the cached one. Hold `choices_lock`."""
    if len(choices) >= _MAX_CACHED_CHOICES:
        flush_calls(choices.pop(next(iter(choices))))
    return choices.setdefault(key, choice)


def flush_calls(choice: Choice) -> None:
    """Add a choice's calls since the last flush to the totals and to the miss log."""
    with _counts_lock:
        if not (calls := choice.calls - choice.flushed_calls):
            return
        choice.flushed_calls += calls
        served = choice.served if choice.served in ("exact", "near") else "default"
        row = choice.row.shape if choice.row else choice.shape if served == "exact" else {}
        _totals[choice.kernel, served, tuple(row.items())] += calls
        if choice.misses:
            choice.next_flush = choice.flushed_calls + 1
            choice.misses.add(calls)


def forget() -> None:
    """Drop all tables, choices and counts, as if the process had just started."""
    clear_choices()
    _totals.clear()
    miss_log.forget()
    tables.forget()


def _find_config(
    index: RowIndex,
    shape: Shape,
    legal_config: Callable[[Row], Config | None],
    passes_cost_check: Callable[[Row, Config], bool],
) -> tuple[str, Row | None, Config | None]:
    """Return the value for `Choice.served`, and the row and its config if one serves."""
    if (row := index.exact(shape)) and (config := legal_config(row)):
        return "exact", row, config
    reason = "illegal" if row else "out of range" if index.has_compatible_row(shape) else "no row"
    for row in index.nearest(shape):
        if config := legal_config(row):
            # Only the nearest legal row is checked. Further ones seldom pass, and there may be thousands.
            return ("near", row, config) if passes_cost_check(row, config) else ("unsuited", None, None)
        reason = "illegal"
    return reason, None, None


def choose_for_template(
    template: Template, key: Hashable, shape: Shape, hardware: Hardware, called: Shape | None = None
) -> Choice:
    """Choose a template's config for a shape, and cache the choice under `key`."""
    default, rules = template.default_for(shape, hardware), knob_rules_of(template)

    def legal_config(row: Row) -> Config | None:
        try:
            config = default | launch_options.normalize(row.knobs, hardware)
            possible = config.keys() == default.keys() and not rules.problem(default | row.knobs)
            return config if possible and template.allows(config, shape, hardware) else None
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
        index=functools.partial(index_for, template, hardware),
        default=default,
        legal_config=legal_config,
        passes_cost_check=passes_cost_check,
        length_keys=getattr(template, "length_keys", ()),
        called=called,
    )


def index_for(template: Template, hardware: Hardware) -> RowIndex:
    """Return the rows that a template may use on a device. Hold `choices_lock`."""
    if (key := (template, hardware.name)) not in indexes:
        # A row that was exported before a shape key existed has that key's default.
        defaults = {name: k.default for name, k in template.keys.items() if k.default is not None and not k.sample}
        found = tables.rows_for(template.name, hardware.name, template_version(template, hardware.backend))
        rows = ((defaults | row.shape, row) for _, rows in found for row in rows)
        sizes, rules = template.sizes, knob_rules_of(template)

        def size_keys(row: Row) -> Sequence[str]:
            if row.near is not None:
                return row.near
            # A built-in kernel is correct wherever its config is legal, so even an unchecked row serves nearby shapes.
            return () if rules.experimental and rules.experimental_knob(row.knobs) else sizes

        indexes[key] = RowIndex(rows, size_keys)
    return indexes[key]


def _flush_all() -> None:
    for choice in choices.copy().values():
        flush_calls(choice)
    with _counts_lock:
        miss_log.flush()


def _tables_changed() -> None:
    clear_choices()
    for listener in table_listeners:
        listener()


def clear_choices() -> None:
    """Drop the cached choices and indexes, and keep their counts."""
    _flush_all()
    choices.clear()
    indexes.clear()
    for cache in derived_caches:
        cache.clear()


def _before_fork() -> None:
    # Without this, the child could inherit a held lock, or lose the calls so far from its totals.
    choices_lock.acquire()
    _counts_lock.acquire()
    _flush_all()


def _after_fork() -> None:
    _counts_lock.release()
    choices_lock.release()


def _after_fork_in_child() -> None:
    miss_log.start_worker()
    _after_fork()


def _flush_at_worker_exit(_: object = None) -> None:
    """Flush when a `multiprocessing` worker ends, which skips `atexit`. A new worker inherits no finalizers."""
    multiprocessing.util.Finalize(None, _flush_all, exitpriority=0)


atexit.register(_flush_all)
os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork_in_child)
multiprocessing.util.register_after_fork(_flush_all, _flush_at_worker_exit)
if multiprocessing.parent_process():
    _flush_at_worker_exit()
    miss_log.start_worker()
