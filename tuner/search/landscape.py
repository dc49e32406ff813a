"""Reads and writes landscapes: CSV files with the recorded result of every config on some shapes.

`tuner db dump` writes one, and `tuner replay` searches it in place of a device.
"""

import csv
import io
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tuner.errors import BadInput
from tuner.files import UNDECODABLE, read_text
from tuner.search.options import MAX_KNOBS
from tuner_db import STATUSES, Study, canonical, format_kv

_REQUIRED = ("shape", "status", "us")
_METADATA = ("shared", "regs", "spills")
_RESERVED = (*_REQUIRED, "compile_s", *_METADATA)
_HEADER = re.compile("^" + "".join(rf"(?=.*\b{name}\b)" for name in _REQUIRED), re.IGNORECASE | re.MULTILINE)
_WORDS = {"true": True, "false": False, "none": None}
_MAX_BYTES = 64 * 2**20
_MAX_LINES = 1_000_000
_MAX_LINE_LENGTH = 2**20


class Row(NamedTuple):
    """One config's recorded result on one shape."""

    config: dict[str, Any]
    us: float | None  # None for a config that failed


def read(path: Path) -> dict[str, list[Row]]:
    """Returns a landscape's rows, by the text of their shape. Raises BadInput, with the line, for a bad file."""
    lines = _lines(path)
    header = [_column_name(name) for name in next(lines, (0, []))[1]]
    if missing := [name for name in _REQUIRED if name not in header]:
        raise BadInput(f"{path} has no column {missing[0]}: a landscape has shape, status, us and one column per knob")
    knobs = [name for name in header if name and name not in _RESERVED]
    if not knobs or len(set(filter(None, header))) < len(list(filter(None, header))):
        raise BadInput(f"{path} needs a column for each knob, and each name once: fix its header")
    if len(knobs) > MAX_KNOBS:
        raise BadInput(f"{path} is over the limit of {MAX_KNOBS} knobs: drop the columns that are not knobs")
    shapes: dict[str, dict[str, Row]] = {}
    for number, cells in lines:
        try:
            if len(cells) != len(header):
                raise ValueError(f"it has {len(cells)} cells, and the header has {len(header)}")
            fields = dict(zip(header, cells, strict=True))
            row, rows = _row(fields, knobs), shapes.setdefault(fields["shape"], {})
            if rows.setdefault(canonical(row.config), row) != row:
                raise ValueError("an earlier line has the same shape and config, and another result")
            if row.config.keys() != next(iter(rows.values())).config.keys():
                raise ValueError("it fills other knobs than that shape's first line")
        except ValueError as error:
            raise BadInput(f"{path}, line {number}: {error}; fix it") from error
    if not shapes:
        raise BadInput(f"{path} has no rows: record some with `tuner search --exhaustive` and `tuner db dump`")
    return {shape: list(rows.values()) for shape, rows in shapes.items()}


def render(studies: Iterable[Study]) -> tuple[str, int]:
    """Returns the studies' trials as a landscape, and their number. Every kind of failure is written as `invalid`."""
    knobs: dict[str, None] = {}
    # Only the text of each row is kept, with its number of knobs, since a later study may add columns.
    rows = []
    for study in studies:
        shape = format_kv(study.shape)
        for trial in study.trials:
            knobs |= dict.fromkeys(trial.config)
            outcome = trial.outcome
            result = ("ok", f"{outcome.us:.6g}") if outcome.status == "ok" else ("invalid", "")
            metadata = f"{outcome.compile_s:.2f}", *map(outcome.kernel_metadata.get, _METADATA)
            values = (str(trial.config.get(name, "")) for name in knobs)
            rows.append((_csv_line([shape, *result, *metadata, *values]), len(knobs)))
    if clash := [name for name in knobs if _column_name(name) in _RESERVED]:
        raise BadInput(f"knob {clash[0]} has the name of a landscape's own column: rename it")
    lines = (f"{line}{',' * (len(knobs) - width)}\n" for line, width in rows)
    return _csv_line([*_RESERVED, *knobs]) + "\n" + "".join(lines), len(rows)


def _csv_line(cells: Sequence[Any]) -> str:
    csv.writer(text := io.StringIO(), lineterminator="\n").writerow(cells)
    return text.getvalue().removesuffix("\n")


def value_of(text: str) -> Any:
    """Returns the number, bool or None that a cell spells, or else its text."""
    for kind in (int, float):
        try:
            if math.isfinite(number := kind(text)):
                return int(number) if number == int(number) else number
        except (OverflowError, ValueError):
            continue
    return _WORDS.get(text.lower(), text)


def _column_name(heading: str) -> str:
    """Returns a reserved column's standard name, such as `compile_s` for `Compile S`. A knob's name is unchanged."""
    name = re.sub(r"[\s-]+", "_", heading.lower())
    return name if name in _RESERVED else heading


def _lines(path: Path) -> Iterator[tuple[int, list[str]]]:
    """Yields the line number and the stripped cells of each non-blank row, from the header on."""
    text = read_text(path, "CSV", _MAX_BYTES, "split it by shape")
    if text.count("\n") > _MAX_LINES or max(map(len, text.split("\n"))) > _MAX_LINE_LENGTH:
        raise BadInput(f"{path} is over the limit of {_MAX_LINES:,} lines of up to 1 MiB: split it by shape")
    # Titles above the header are skipped.
    start = found.start() if (found := _HEADER.search(text)) else 0
    skipped, text = text.count("\n", 0, start), text[start:]
    delimiter = max(",;\t", key=text.lstrip().partition("\n")[0].count)
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        for row in reader:
            # In Excel's plain CSV, a non-breaking space is undecodable.
            if any(cells := [cell.strip().strip(f" {UNDECODABLE}") for cell in row]):
                yield skipped + reader.line_num, cells
    except csv.Error as error:
        raise BadInput(f"cannot read {path} ({error}): give a CSV file") from error


def _row(fields: dict[str, str], knobs: list[str]) -> Row:
    status, us = fields["status"].lower(), value_of(fields["us"])
    if status not in STATUSES:
        raise ValueError(f"status is {fields['status']!r}, and must be ok or invalid")
    if status == "ok" and not (type(us) in (int, float) and us > 0):
        raise ValueError(f"us is {fields['us']!r}, and an ok row needs a positive time")
    return Row({name: value_of(fields[name]) for name in knobs if fields[name]}, us if status == "ok" else None)
