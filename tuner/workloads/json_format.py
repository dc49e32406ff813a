"""Reads the rows of a JSON or JSON Lines shape file, keeping each row's line number for errors."""

import bisect
import itertools
import json
import re
from collections.abc import Iterator
from typing import Any

from tuner.files import check_depth
from tuner.workloads import cells
from tuner.workloads.input_file import MAX_LINES, InputFile, Pairs, Row

_JSON_START = re.compile(r"""^[ \t]*(\{\s*["'}]|\[\s*[\[{"\]])""", re.MULTILINE)
# What may lie between values: white space, commas, comments and Markdown fences.
_GAP = re.compile(r"(?:[\s,]|(?:#|//|```).*)*+")
# Objects become tuples of pairs, so that a repeated name can be detected.
_DECODER = json.JSONDecoder(object_pairs_hook=tuple)


def matches(file: InputFile) -> bool:
    """Returns whether the file looks like JSON."""
    named = file.path.suffix.lower() in (".json", ".jsonl", ".ndjson") and file.text.lstrip().startswith(("[", "{"))
    return named or bool(_JSON_START.search(file.text, 0, 4096))


def rows(file: InputFile) -> Iterator[Row]:
    """Yields the rows of each top-level value, which may be a row, a list of rows, or an object with such a list."""
    text = file.text
    line_ends = [found.start() for found in re.finditer("\n", text)]

    def line(offset: int) -> int:
        return bisect.bisect_left(line_ends, offset) + 1

    at, count = _skip_gap(text, 0), itertools.count(1)
    if not text.startswith(("[", "{"), at) and (start := _JSON_START.search(text, at)):
        file.note(line(at), "skipped as a title")
        at = start.start(1)
    while at < len(text):
        try:
            value, end = _DECODER.raw_decode(text, at)
        except json.JSONDecodeError as error:
            # A truncated line makes the parser fail at the start of the next one.
            truncated = text.startswith("{", error.pos) and line(error.pos) == line(at) + 1
            raise file.error(error.lineno - truncated, f"not valid JSON ({error.msg}): fix or delete it") from error
        except (ValueError, RecursionError) as error:
            raise file.error(line(at), "this JSON is nested too deeply, or has too long a number: fix it") from error
        check_depth(value, f"{file.path}, line {line(at)}")
        for offset, item, shared in _items(text, at, value):
            if next(count) > MAX_LINES:
                raise file.error(line(offset), f"the file is over the limit of {MAX_LINES:,} rows: count the repeats")
            yield _row(file, line(offset), item, shared)
        at = _skip_gap(text, end)


def _items(text: str, at: int, value: Any) -> Iterator[tuple[int, Any, Pairs]]:
    """Yields each row in a top-level value, with its offset in the text and the fields of the object around it."""
    shared: Pairs = ()
    if isinstance(value, tuple) and not any(cells.normalize_name(name) == "shape" for name, _ in value):
        lists = [pair for pair in value if _holds_rows(*pair)]
        if len(lists) == 1:
            shared = [pair for pair in value if pair is not lists[0]]
            name, value = lists[0]
            found = re.compile(rf'"{re.escape(name)}"\s*:\s*(?=\[)').search(text, at)
            at = found.end() if found else at
    if not isinstance(value, list):
        yield at, value, shared
        return
    for offset, item in zip(itertools.chain(_offsets(text, at), itertools.repeat(at)), value, strict=False):
        yield offset, item, shared


def _holds_rows(name: str, value: Any) -> bool:
    return isinstance(value, list) and (
        cells.normalize_name(name) in ("shapes", "results") or any(isinstance(each, tuple) for each in value)
    )


def _offsets(text: str, at: int) -> Iterator[int]:
    """Yields the offset of each item of the list that starts at `at`."""
    if text[at] == "[":
        at += 1
        while text[at := _skip_gap(text, at)] != "]":
            yield at
            at = _DECODER.raw_decode(text, at)[1]


def _skip_gap(text: str, at: int) -> int:
    found = _GAP.match(text, at)
    return found.end() if found else at


def _row(file: InputFile, line: int, item: Any, shared: Pairs) -> Row:
    file.check_columns(line, len(shared) + (len(item) if isinstance(item, tuple) else 0))
    if isinstance(item, str):
        return Row(line, shared, item)
    if not isinstance(item, tuple):
        raise file.error(line, 'bare sizes could be in any order: write each shape as {"name": size, ...}')
    fields = list(shared)
    shape: list[tuple[str, Any]] = []
    for name, value in item:
        if isinstance(value, tuple) and cells.normalize_name(name) in ("shape", "sample"):
            shape += value
        else:
            fields.append((name, value))
    return Row(line, fields, shape)
