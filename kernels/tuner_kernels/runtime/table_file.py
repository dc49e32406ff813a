"""Reads a table that `tuner export` wrote, as JSON or as Python. docs/tables.md describes the format."""

import contextlib
import functools
import json
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tuner_kernels.runtime import python_table
from tuner_kernels.template import Config, Shape

FORMAT = 1
MAX_ROWS = 200_000
MAX_BYTES = 128 * 2**20

# A row has five dicts and one list, with about 40 values in all.
_MAX_BRACKETS_PER_ROW, _MAX_COMMAS_PER_ROW = 7, 64
_SCALARS = {int, float, str, bool, type(None)}
_SIZE_ADVICE = "export fewer shapes, or one --kernel to a table"
_MALFORMED = (KeyError, OverflowError, SyntaxError, TypeError, ValueError)


@dataclass(frozen=True, slots=True)
class Row:
    """The tuned config of one kernel, for one shape on one device model. Rows share their dicts: do not change them."""

    kernel: str
    device: str
    shape: Shape
    sample: Shape  # the keys that only shaped the search's inputs
    config: Config  # the knobs that reach Triton
    host: Config  # the knobs that only the launcher reads
    us: float | None
    gain: float | None  # the speed-up over the default config
    # The size keys along which export checked the config on nearby shapes, and it passed. None if it was not checked.
    near: tuple[str, ...] | None
    ratio: float | None = None  # the fastest peer's time over ours, if the peers were timed with this config
    eager_ratio: float | None = None  # the same for the code that an eager model runs, where that is slower

    @property
    def knobs(self) -> Config:
        """Return the whole config, host knobs included."""
        return self.config | self.host

    @property
    def knobs_id(self) -> tuple[int, int]:
        """Return a key that is the same for a table's rows with the same knobs, so that those are checked once."""
        return id(self.config), id(self.host)


@dataclass(frozen=True, eq=False)
class Table:
    """The contents of one table file."""

    path: Path
    # By (kernel, device): the versions that the rows were measured with, and the rules for omitted shape keys.
    setups: dict[tuple[str, str], dict[str, Any]]
    rows: list[Row]


def read(path: Path) -> Table:
    """Read a .json or .py table, or raise ValueError. A .py table is parsed, and never run."""
    content, parser = _read_within_limits(path), _RowParser()
    try:
        parse = json.loads if path.suffix.lower() == ".json" else python_table.loads
        table = parse(content, object_hook=parser.row_or_dict)
        if not isinstance(version := table["format"], int | float):
            raise TypeError(f"its format is {version!r:.40}, and not a number")
        parsed = _parse_table(path, table, parser) if version <= FORMAT else None
    except RecursionError as error:
        raise ValueError(f"{path} is not a table from `tuner export` (it is nested too deeply)") from error
    except _MALFORMED as error:
        raise ValueError(f"{path} is not a table from `tuner export` ({_cause(error)}): export it again") from error
    if parsed is None:
        raise ValueError(
            f"{path} has table format {version}, and this release reads up to {FORMAT}: upgrade triton-tuner"
        )
    if len(parsed.rows) > MAX_ROWS:
        raise _too_many_rows(path)
    return parsed


def shape_key(shape: Shape, without: tuple[str, ...] = ()) -> tuple[tuple[str, ...], tuple[Any, ...]]:
    """Return a shape's sorted names and their values, as a dict key that takes little memory."""
    names = _sorted_names(tuple(shape), without)
    return names, tuple(map(shape.__getitem__, names))


@functools.lru_cache(256)
def _sorted_names(names: tuple[str, ...], without: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(sorted(name for name in names if name not in without))


def _read_within_limits(path: Path) -> bytes:
    with path.open("rb") as file:
        # A pipe has no size, so read one byte past the limit.
        content = file.read(MAX_BYTES + 1)
    if len(content) > MAX_BYTES:
        raise ValueError(f"{path} is over the limit of {MAX_BYTES // 2**20} MiB for a table: {_SIZE_ADVICE}")
    # Parsing takes memory for each dict, list and value, so they are counted first.
    brackets, commas = content.count(b"{") + content.count(b"["), content.count(b",")
    if brackets > _MAX_BRACKETS_PER_ROW * MAX_ROWS or commas > _MAX_COMMAS_PER_ROW * MAX_ROWS:
        raise _too_many_rows(path)
    return content


def _too_many_rows(path: Path) -> ValueError:
    return ValueError(f"{path} is over the limit of {MAX_ROWS:,} rows for a table: {_SIZE_ADVICE}")


def _cause(error: Exception) -> str:
    return f"it has no {error}" if isinstance(error, KeyError) else str(error)


def _parse_table(path: Path, table: dict[str, Any], parser: "_RowParser") -> Table:
    rows = []
    for number, row in enumerate(table["rows"], 1):
        try:
            rows.append(row if isinstance(row, Row) else parser.row(row))
        except _MALFORMED as error:
            raise ValueError(f"row {number}: {_cause(error)}") from error
    setups = {(setup["kernel"], setup["device"]): _parse_setup(setup) for setup in table["setups"]}
    if missing := {(row.kernel, row.device) for row in rows} - setups.keys():
        raise ValueError(f"it has no setup for {' on '.join(missing.pop())}")
    return Table(path, setups, rows)


def _parse_setup(setup: dict[str, Any]) -> dict[str, Any]:
    versions = {name: str(setup[name]) for name in ("template", "triton", "driver")}
    return versions | {"timer": setup.get("timer")} | {name: _flat(setup[name]) for name in ("defaults", "same_as")}


def _flat(given: Any) -> dict[str, Any]:
    """Return a dict of numbers and names, with its text interned. Raise ValueError if it holds anything else."""
    values = dict(given)
    if not _SCALARS.issuperset(map(type, values.values())):
        name = next(name for name, value in values.items() if type(value) not in _SCALARS)
        raise ValueError(f"{name} is {values[name]!r:.40}, which is no number or name")
    return {sys.intern(name): sys.intern(value) if type(value) is str else value for name, value in values.items()}


class _RowParser:
    """Builds one table's rows. Equal configs become one object, since a large table repeats a few of them."""

    def __init__(self) -> None:
        self._dicts: dict[str, dict[str, Any]] = {}
        self._names: dict[tuple[str, ...], tuple[str, ...]] = {}

    def row(self, row: Any) -> Row:
        """Return a row, or raise one of `_MALFORMED`."""
        if not isinstance(row, dict):
            raise TypeError(f"it is {row!r:.40}, and not an object")
        near = None if row.get("near") is None else tuple(row["near"])
        us, gain, ratio, eager_ratio = map(row.get, ("us", "gain", "ratio", "eager_ratio"))
        return Row(
            sys.intern(row["kernel"]),
            sys.intern(row["device"]),
            _flat(row["shape"]),
            self._shared(row.get("sample", {})),
            self._shared(row["config"]),
            self._shared(row["host"]),
            us and float(us),
            gain and float(gain),
            near and self._names.setdefault(near, near),
            None if ratio is None else float(ratio),
            None if eager_ratio is None else float(eager_ratio),
        )

    def row_or_dict(self, value: dict[str, Any]) -> Row | dict[str, Any]:
        """Convert a row as soon as it is parsed, which saves memory. A malformed one is left to be reported later."""
        if "shape" in value:
            with contextlib.suppress(*_MALFORMED):
                return self.row(value)
        return value

    def _shared(self, values: Any) -> dict[str, Any]:
        # The text tells 1 from 1.0 and True, which are equal.
        if (text := repr(values)) not in self._dicts:
            self._dicts[text] = _flat(values)
        return self._dicts[text]
