"""JSON and JSON Lines."""

import bisect
import itertools
import json
import re
from collections.abc import Iterator
from typing import Any

from tuner.workloads import columns
from tuner.workloads.source import Pairs, Row, Source

_OPENING = re.compile(r"""^[ \t]*(\{\s*["'}]|\[\s*[\[{"\]])""", re.MULTILINE)
_GAP = re.compile(r"(?:[\s,]|(?:#|//|```).*)*")
# Objects become tuples of pairs, so that a name given twice is seen.
_DECODER = json.JSONDecoder(object_pairs_hook=tuple)


def recognises(source: Source) -> bool:
    named = source.path.suffix.lower() in (".json", ".jsonl", ".ndjson") and source.text.lstrip().startswith(("[", "{"))
    return named or bool(_OPENING.search(source.text, 0, 4096))


def rows(source: Source) -> Iterator[Row]:
    """From any number of values, each a row, a list of rows, or an object that holds such a list."""
    text = source.text
    ends = [found.start() for found in re.finditer("\n", text)]

    def line(offset: int) -> int:
        return bisect.bisect_left(ends, offset) + 1

    at = _skip(text, 0)
    if not text.startswith(("[", "{"), at) and (opening := _OPENING.search(text, at)):
        source.remark(line(at), "skipped as a title")
        at = opening.start(1)
    while at < len(text):
        try:
            value, end = _DECODER.raw_decode(text, at)
        except json.JSONDecodeError as error:
            # A line that was cut short fails only on the next.
            cut = text.startswith("{", error.pos) and line(error.pos) == line(at) + 1
            raise source.error(error.lineno - cut, f"not valid JSON ({error.msg}): mend or delete it") from error
        except (ValueError, RecursionError) as error:
            raise source.error(line(at), "this JSON is nested too deeply, or has too long a number: mend it") from error
        for offset, item, shared in _items(text, at, value):
            yield _row(source, line(offset), item, shared)
        at = _skip(text, end)


def _items(text: str, at: int, value: Any) -> Iterator[tuple[int, Any, Pairs]]:
    """Each row's offset, the row, and the fields that it shares with the others."""
    shared: Pairs = ()
    if isinstance(value, tuple) and not any(columns.folded(name) == "shape" for name, _ in value):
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
        columns.folded(name) in ("shapes", "results") or any(isinstance(each, tuple) for each in value)
    )


def _offsets(text: str, at: int) -> Iterator[int]:
    """Of the items of the list that opens there."""
    if text[at] == "[":
        at += 1
        while text[at := _skip(text, at)] != "]":
            yield at
            at = _DECODER.raw_decode(text, at)[1]


def _skip(text: str, at: int) -> int:
    found = _GAP.match(text, at)
    return found.end() if found else at


def _row(source: Source, line: int, item: Any, shared: Pairs) -> Row:
    if isinstance(item, str):
        return Row(line, shared, item)
    if not isinstance(item, tuple):
        raise source.error(line, 'bare sizes could be in any order: write each shape as {"name": size, ...}')
    fields = list(shared)
    shape: list[tuple[str, Any]] = []
    for name, value in item:
        if isinstance(value, tuple) and columns.folded(name) in ("shape", "sample"):
            shape += value
        else:
            fields.append((name, value))
    return Row(line, fields, shape)
