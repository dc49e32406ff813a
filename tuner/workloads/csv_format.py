"""Reads the rows of a table with a header, such as CSV, TSV or Markdown, skipping titles and comments."""

import csv
import itertools
import re
from collections.abc import Callable, Iterator, Sequence

from tuner.errors import BadInput
from tuner.workloads import cells
from tuner.workloads.input_file import InputFile, Row

_DELIMITERS = ",\t;|"
_MAX_HEADER_SEARCH_LINES = 100
# Spreadsheet errors such as #N/A, #DIV/0! and #### are not comments.
_COMMENT = re.compile(r"\s*(//|#(?!N/A|[A-Z/0]+[!?]|##+[,;\t]))")
# A horizontal rule or a Markdown fence.
_RULE = re.compile(r"[-=:+|\s]*|```\w*")
_SPLIT_NUMBER = re.compile(r"(^|,)\d{1,3},\d{3},")

# Tells whether a column name refers to a shape key.
IsKey = Callable[[str], bool]


def rows(file: InputFile, is_key: IsKey) -> Iterator[Row] | None:
    """Returns the rows below the header, or None if the file has no header."""
    lines = file.text.split("\n")
    filled = (index for index, line in enumerate(lines) if line.strip(f'{_DELIMITERS} "'))
    first_lines = list(itertools.islice(filled, _MAX_HEADER_SEARCH_LINES))
    if (found := _find_header([lines[index][:4096] for index in first_lines], is_key)) is None:
        return None
    place, delimiter = found
    for index in first_lines[:place]:
        above = [cell for cell in _split(lines[index], delimiter) if cell]
        if len(above) > 1 and all(map(cells.is_number, above)):
            raise file.error(index + 1, "this row comes before the header: move the header to the top")
        if not (_COMMENT.match(lines[index]) or lines[index].lower().startswith("sep=")):
            file.note(index + 1, "skipped as a title")
    return _rows(file, _records(file, lines, first_lines[place], delimiter), delimiter, is_key)


def _find_header(lines: Sequence[str], is_key: IsKey) -> tuple[int, str] | None:
    """Returns the header's index in `lines` and its delimiter.

    The header is the line that names the most shape keys, among those above the first row of numbers.
    """
    fallback = None
    # Spaces are tried last, because any title would split on them.
    for delimiters in (_DELIMITERS, " "):
        # (keys named, is not a comment, delimiter preference, line index, delimiter, key columns): the max is best.
        candidates: list[tuple[int, bool, int, int, str, list[int]]] = []
        for index, line in enumerate(lines):
            split = {delimiter: _split(line, delimiter) for delimiter in delimiters}
            for *_, place, delimiter, key_columns in sorted(candidates, reverse=True):
                if any(cells.is_number(cell) for at, cell in enumerate(split[delimiter]) if at in key_columns):
                    return place, delimiter
            for delimiter, names in split.items():
                if key_columns := [at for at, name in enumerate(names) if is_key(name)]:
                    rank = len(key_columns), not _COMMENT.match(line), -delimiters.index(delimiter)
                    candidates.append((*rank, index, delimiter, key_columns))
        if candidates and delimiters != " ":
            fallback = max(candidates)[3:5]
    return fallback


def _split(line: str, delimiter: str) -> list[str]:
    if delimiter == " ":
        return line.removeprefix("#").split()
    return [cell.strip() for cell in next(csv.reader([line[:4096]], delimiter=delimiter, skipinitialspace=True), [])]


def _records(file: InputFile, lines: list[str], start: int, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """Yields each record's first line number and its cells. A quoted cell may span lines."""
    first = 0

    def data_lines() -> Iterator[str]:
        nonlocal first
        for number, line in enumerate(lines[start:], start + 1):
            if first:
                yield f"{line}\n"
            elif number > start + 1 and _COMMENT.match(line):
                if any(map(cells.is_number, _split(line, delimiter)[1:])):
                    file.note(number, "skipped as a comment")
            elif not _RULE.fullmatch(line):
                first = number
                yield f"{' '.join(_split(line, ' ')) if delimiter == ' ' else line.rstrip(' ')}\n"

    try:
        # Strict, or an unclosed quote would swallow the rows after it.
        for record in csv.reader(data_lines(), delimiter=delimiter, skipinitialspace=True, strict=True):
            yield first, [cell.strip() for cell in record]
            first = 0
    except csv.Error as error:
        raise file.error(first, f"cannot read this row ({error}): fix its quotes") from error


def _rows(file: InputFile, records: Iterator[tuple[int, list[str]]], delimiter: str, is_key: IsKey) -> Iterator[Row]:
    """Pairs each record's cells with the header's names, and checks that their numbers agree."""
    header: list[str] = []
    widths: dict[int, tuple[int, list[str]]] = {}
    for line, record in records:
        filled = [cell for cell in record if cell]
        if not filled:
            continue
        file.check_columns(line, len(filled))
        # Concatenated files each bring their own header.
        if not header or filled == header or (not any(map(cells.is_number, filled)) and sum(map(is_key, filled)) > 1):
            header, widths = record[: max(at for at, cell in enumerate(record) if cell) + 1], {}
            file.check_columns(line, len(header))
            several_keys = sum(map(is_key, header)) > 1
            if any(name.lower().endswith("-tflops") for name in header):
                file.note(line, "what the benchmark fixes, such as dtype, takes our default: add it as a column")
        elif several_keys and len(filled) == 1 and re.fullmatch(r"[^\W\d][^=,;\t]*", filled[0]):
            file.note(line, "skipped as a title")
        else:
            if any(record[len(header) :]) or (delimiter == " " and len(record) != len(header)):
                raise _width_error(file, line, record, header)
            if len(record) < len(header):
                file.note(line, "fewer cells than headings, so the last are read as blank")
            if len(record) not in widths:
                widths[len(record)] = line, record
                # Extra blank cells are usually trailing delimiters, but an unquoted 8,192 also makes a row longer.
                at, longest = widths[max(widths)]
                uneven = delimiter == "," and len(widths) > 1 and len(longest) > len(header)
                if uneven and _SPLIT_NUMBER.search(",".join(longest)):
                    raise _width_error(file, at, longest, header)
            yield Row(line, list(zip(header, record, strict=False)), delimiter=delimiter)


def _width_error(file: InputFile, line: int, record: list[str], header: list[str]) -> BadInput:
    return file.error(line, f"{len(record)} cells under {len(header)} headings: fix it, or quote a cell with a comma")
