"""Keeps the tables that this process uses, and warns of those that it cannot use in full.

From lowest to highest precedence, they are the shipped tables, those in $TUNER_TABLES, and those given to `use_table`.
"""

import functools
import itertools
import os
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import triton

from tuner_kernels.runtime import knob_rules
from tuner_kernels.runtime.table_file import Row, Table, read, shape_key
from tuner_kernels.version import RESERVED_NAMES, is_builtin_result

SHIPPED = Path(__file__).parents[1] / "shipped"

_MAX_ROWS_NAMED = 10

_added: dict[Path, Table] = {}
_aliases: dict[str, str] = {}
# The keys are weak, so that a table that has been replaced is freed.
_warned: WeakKeyDictionary[Table, set[str]] = WeakKeyDictionary()


def load(path: Path) -> Table:
    """Read a user's table, and warn of rows whose knobs have impossible values."""
    table = read(path)

    def problem(row: Row) -> str | None:
        built_in = is_builtin_result(row.kernel, table.setups[row.kernel, row.device]["template"])
        return _rules(row.kernel, built_in).problem(row.knobs)

    warn_of_bad_rows(table, "knobs", problem)
    return table


def add(table: Table, aliases: Mapping[str, str]) -> None:
    """Give a table the highest precedence, and record the device aliases."""
    _added.pop(table.path, None)
    _added[table.path] = table
    _aliases.update(aliases)


def drop(path: Path) -> None:
    """Stop using a table that was added."""
    _added.pop(path, None)


def users_tables() -> list[Table]:
    """Return the tables in use, other than the shipped ones, from lowest to highest precedence."""
    return [*_tables_from_environment(), *_added.values()]


def all_rows() -> Iterator[Row]:
    """Yield the rows of every table in use, whichever device they are for."""
    return (row for table in (*_shipped_tables(), *users_tables()) for row in table.rows)


def rows_for(kernel: str, device: str, version: str | None) -> Iterator[tuple[Table, list[Row]]]:
    """Yield each table with its rows for this kernel and device, from lowest to highest precedence.

    It warns of rows that were measured with another Triton, or another `version` of the template if that is given.
    Those of them that turn on an experimental knob are left out. A built-in and a user's kernel of the same name get
    only their own rows.
    """
    built_in = is_builtin_result(kernel, version) if version else kernel in RESERVED_NAMES
    layers = [each for each in _layers([kernel], device) if is_builtin_result(kernel, each[1]["template"]) == built_in]
    rules = _rules(kernel, built_in)
    current = {"triton": triton.__version__} | ({"template": version} if version else {})
    for index, (table, setup, rows) in enumerate(layers):
        changes = [f"{name} {setup[name]}, not {current[name]}" for name in current if setup[name] != current[name]]
        kept = [row for row in rows if not rules.experimental_knob(row.knobs)] if changes else rows
        # Shipped rows get no warning: the defaults that would replace them are just as unchecked on this version.
        if changes and table not in _shipped_tables():
            # Nor does a table whose rows are all overridden, as they are once the user has followed the advice.
            overridden = {shape_key(row.shape) for *_, later in layers[index + 1 :] for row in later}
            if any(shape_key(row.shape) not in overridden for row in rows):
                message = (
                    f"was measured with {' and '.join(changes)}. Its configs are used unchecked: run "
                    f"`tuner verify {table.path} --retune` and `tuner export --out table.json`, and set "
                    "TUNER_TABLES=table.json."
                )
                warn_once(table, "version", message)
                if len(kept) < len(rows):
                    knobs = " or ".join(rules.experimental)
                    message = (
                        f"has rows with {knobs}, which is experimental. They are not used until they are verified."
                    )
                    warn_once(table, "experimental", message)
        yield table, kept


def rows_for_source(names: Sequence[str], device: str, version: str) -> Iterator[tuple[Table, list[Row]]]:
    """Yield each table's rows for a captured kernel, like `rows_for`, but only those for this version of its source.

    `names` are the kernel's name and then its unique name, which takes precedence.
    """
    layers = [layer for layer in _layers(names, device) if layer[1]["template"] == version]
    for table, setup, rows in layers:
        if setup["triton"] != triton.__version__:
            message = (
                f"was measured with triton {setup['triton']}, not {triton.__version__}. Its configs are used "
                "unchecked: run `tuner tune` again."
            )
            warn_once(table, "version", message)
        yield table, rows
    models = (device, alias_of(device))
    for table in () if layers else users_tables():
        if any(kernel.partition("@")[0] == names[0] and model in models for kernel, model in table.setups):
            message = (
                f"has rows for {names[0]}, whose source or configs have changed since. They are not used: run "
                "`tuner tune` again."
            )
            warn_once(table, f"source of {names[0]}", message)


def alias_of(device: str) -> str:
    """Return the device model whose rows this one may use, which is itself if it has no alias."""
    return (_aliases_from_environment() | _aliases).get(device, device)


def warn_once(table: Table, cause: str, message: str) -> None:
    """Warn about a table, at most once for each cause."""
    if cause not in (causes := _warned.setdefault(table, set())):
        causes.add(cause)
        warnings.warn(f"The table {table.path} {message}", stacklevel=2)


def warn_of_bad_rows(table: Table, cause: str, problem: Callable[[Row], str | None]) -> None:
    """Give one warning that names the rows with a problem. That is asked once for each kernel, device and config."""
    distinct = {(row.kernel, row.device, row.knobs_id): row for row in table.rows}
    if not (problems := {key: found for key, row in distinct.items() if (found := problem(row))}):
        return
    numbered = ((n, row, problems.get((row.kernel, row.device, row.knobs_id))) for n, row in enumerate(table.rows, 1))
    bad = [each for each in numbered if each[-1]]
    lines = [
        f"row {number}, {row.kernel} {','.join(f'{name}={value}' for name, value in row.shape.items())}: {found}"
        for number, row, found in bad[:_MAX_ROWS_NAMED]
    ]
    more = [f"and {len(bad) - len(lines):,} more"] * (len(bad) > len(lines))
    warn_once(table, cause, "\n  ".join(["has rows that cannot run. They are not used:", *lines, *more]))


def forget() -> None:
    """Drop all tables, aliases and warnings, as if the process had just started."""
    for state in (_added, _aliases, _warned):
        state.clear()
    for cached in (_shipped_tables, _tables_from_environment):
        cached.cache_clear()


def _rules(kernel: str, built_in: bool) -> knob_rules.KnobRules:
    return knob_rules.BY_KERNEL[kernel] if built_in else knob_rules.LAUNCH_OPTION_RULES


def _layers(names: Sequence[str], device: str) -> Iterator[tuple[Table, Mapping[str, Any], list[Row]]]:
    """Yield (table, setup, rows) in rising precedence. Within a table, the device's own rows override its alias's."""
    alias = alias_of(device)
    for table in (*_shipped_tables(), *users_tables()):
        models = sorted({model for _, model in table.setups})
        if models and device not in models and alias not in models and table not in _shipped_tables():
            message = (
                f"is for {' and '.join(models)}, and this device is {device}, so it is not used. Run "
                f'`tuner search` here, or if they are alike set TUNER_ALIASES="{device}={models[0]}".'
            )
            warn_once(table, "device", message)
        for model, kernel in itertools.product(dict.fromkeys((alias, device)), names):
            if setup := table.setups.get((kernel, model)):
                yield table, setup, [row for row in table.rows if (row.kernel, row.device) == (kernel, model)]


def _aliases_from_environment() -> dict[str, str]:
    pairs = [entry.partition("=") for entry in os.environ.get("TUNER_ALIASES", "").split(";") if entry.strip()]
    if not all(device.strip() and alias.strip() for device, _, alias in pairs):
        raise ValueError("TUNER_ALIASES cannot be read: write THIS DEVICE=THE TABLE'S DEVICE, with ; between pairs")
    return {device.strip(): alias.strip() for device, _, alias in pairs}


@functools.cache
def _shipped_tables() -> list[Table]:
    return [read(path) for path in sorted(SHIPPED.glob("*.json"))]


@functools.cache
def _tables_from_environment() -> list[Table]:
    # As in $PATH, the first entry wins, so it comes last here.
    paths = [path for path in os.environ.get("TUNER_TABLES", "").split(os.pathsep) if path]
    try:
        return [load(Path(path).expanduser()) for path in reversed(paths)]
    except (OSError, ValueError) as error:
        raise ValueError(f"TUNER_TABLES names a table that cannot be read: {error}") from error
