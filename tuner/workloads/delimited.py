"""Tables with a header: CSV, TSV and the like."""

import csv
import itertools
import re
from collections.abc import Callable, Iterator, Sequence

from tuner.errors import BadInput
from tuner.workloads import cells
from tuner.workloads.source import Row, Source

_DELIMITERS = ",\t;|"
_LINES_SEARCHED = 100
_COMMENT = re.compile(r"\s*(//|#(?!N/A|[A-Z/0]+[!?]|##+[,;\t]))")
_RULE = re.compile(r"[-=:+|\s]*|```\w*")
_SPLIT_NUMBER = re.compile(r"(^|,)\d{1,3},\d{3},")

Known = Callable[[str], bool]


def rows(source: Source, known: Known) -> Iterator[Row] | None:
    """`known` tells which names are those of shape keys. None if no line is a header."""
    lines = source.text.split("\n")
    filled = (index for index, line in enumerate(lines) if line.strip(f'{_DELIMITERS} "'))
    opening = list(itertools.islice(filled, _LINES_SEARCHED))
    if (found := _header([lines[index][:4096] for index in opening], known)) is None:
        return None
    place, delimiter = found
    for index in opening[:place]:
        above = [cell for cell in _split(lines[index], delimiter) if cell]
        if len(above) > 1 and all(map(cells.is_number, above)):
            raise source.error(index + 1, "this row comes before the header: move the header to the top")
        if not (_COMMENT.match(lines[index]) or lines[index].lower().startswith("sep=")):
            source.remark(index + 1, "skipped as a title")
    return _rows(source, _records(source, lines, opening[place], delimiter), delimiter, known)


def _header(lines: Sequence[str], known: Known) -> tuple[int, str] | None:
    """The line that names most keys, of those above the first row of numbers; and its delimiter."""
    fallback = None
    # Any title has spaces, so they come last.
    for delimiters in (_DELIMITERS, " "):
        candidates: list[tuple[int, bool, int, int, str, list[int]]] = []
        for index, line in enumerate(lines):
            split = {delimiter: _split(line, delimiter) for delimiter in delimiters}
            for *_, place, delimiter, keyed in sorted(candidates, reverse=True):
                if any(cells.is_number(cell) for at, cell in enumerate(split[delimiter]) if at in keyed):
                    return place, delimiter
            for delimiter, names in split.items():
                if keyed := [at for at, name in enumerate(names) if known(name)]:
                    rank = len(keyed), not _COMMENT.match(line), -delimiters.index(delimiter)
                    candidates.append((*rank, index, delimiter, keyed))
        if candidates and delimiters != " ":
            fallback = max(candidates)[3:5]
    return fallback


def _split(line: str, delimiter: str) -> list[str]:
    if delimiter == " ":
        return line.removeprefix("#").split()
    return [cell.strip() for cell in next(csv.reader([line[:4096]], delimiter=delimiter, skipinitialspace=True), [])]


def _records(source: Source, lines: list[str], start: int, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """Each record's first line and its cells. A quoted cell may span lines."""
    first = 0

    def wanted() -> Iterator[str]:
        nonlocal first
        for number, line in enumerate(lines[start:], start + 1):
            if first:
                yield f"{line}\n"
            elif number > start + 1 and _COMMENT.match(line):
                if any(map(cells.is_number, _split(line, delimiter)[1:])):
                    source.remark(number, "skipped as a comment")
            elif not _RULE.fullmatch(line):
                first = number
                yield f"{' '.join(_split(line, ' ')) if delimiter == ' ' else line.rstrip(' ')}\n"

    try:
        # Strict, or an unclosed quote would swallow the rows after it.
        for record in csv.reader(wanted(), delimiter=delimiter, skipinitialspace=True, strict=True):
            yield first, [cell.strip() for cell in record]
            first = 0
    except csv.Error as error:
        raise source.error(first, f"cannot read this row ({error}): mend its quotes") from error


def _rows(source: Source, records: Iterator[tuple[int, list[str]]], delimiter: str, known: Known) -> Iterator[Row]:
    header: list[str] = []
    widths: dict[int, tuple[int, list[str]]] = {}
    for line, record in records:
        filled = [cell for cell in record if cell]
        if not filled:
            continue
        # Files that were joined have a header each.
        if not header or filled == header or (not any(map(cells.is_number, filled)) and sum(map(known, filled)) > 1):
            header, widths = record[: max(at for at, cell in enumerate(record) if cell) + 1], {}
            several = sum(map(known, header)) > 1
            if any(name.lower().endswith("-tflops") for name in header):
                source.remark(line, "what the benchmark fixes, such as dtype, takes our default: add it as a column")
        elif several and len(filled) == 1 and re.fullmatch(r"[^\W\d][^=,;\t]*", filled[0]):
            source.remark(line, "skipped as a title")
        else:
            if any(record[len(header) :]) or (delimiter == " " and len(record) != len(header)):
                raise _misfit(source, line, record, header)
            if len(record) < len(header):
                source.remark(line, "fewer cells than headings, so the last are read as blank")
            if len(record) not in widths:
                widths[len(record)] = line, record
                # Spare blank cells are trailing delimiters, unless an unquoted 8,192 may have pushed them there.
                at, longest = widths[max(widths)]
                uneven = delimiter == "," and len(widths) > 1 and len(longest) > len(header)
                if uneven and _SPLIT_NUMBER.search(",".join(longest)):
                    raise _misfit(source, at, longest, header)
            yield Row(line, list(zip(header, record, strict=False)), delimiter=delimiter)


def _misfit(source: Source, line: int, record: list[str], header: list[str]) -> BadInput:
    return source.error(
        line, f"{len(record)} cells under {len(header)} headings: mend it, or quote a cell with a comma"
    )
