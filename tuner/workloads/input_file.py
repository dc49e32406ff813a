"""A user's input file while it is being read, and the rows that the format readers find in it."""

import contextlib
import gzip
import io
import json
import os
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tuner.errors import BadInput
from tuner.files import read_text

MAX_BYTES = 16 * 2**20
MAX_LINES = 500_000
MAX_COLUMNS = 1000

# For traces and logs, unpacked.
MAX_LOG_BYTES = 2**30

_HEAD_BYTES = 2**20
_MAX_NOTES = 100
_SIZE_ADVICE = "list each shape once, with a count"

# Names and values. Unlike a dict, this keeps a name that is given twice.
Pairs = Sequence[tuple[str, Any]]


class Row(NamedTuple):
    """One record of a shape file, in any format, before it is interpreted."""

    line: int
    # Under the file's own column names: shape keys, a kernel, a count, and anything else.
    fields: Pairs = ()
    # Values that must be shape keys, or text in the syntax of --shape.
    shape: Pairs | str = ()
    delimiter: str = ""  # empty unless the row is from a table


class InputFile:
    """A file's text. It also builds errors that name a line, and collects notes on what was skipped."""

    def __init__(self, path: Path) -> None:
        self.path, self.text = path, read_text(path, "CSV or JSON", MAX_BYTES, _SIZE_ADVICE)
        if self.text.count("\n") > MAX_LINES:
            raise BadInput(f"{path} is over the limit of {MAX_LINES:,} lines: {_SIZE_ADVICE}")
        self._notes: dict[str, set[int]] = {}  # the lines that each applies to

    @contextlib.contextmanager
    def stream(self) -> Iterator[Callable[[int], str]]:
        """Yields a function that reads up to that many further characters."""
        yield io.StringIO(self.text).read

    def error(self, line: int, message: object) -> BadInput:
        """Returns an error that names this file and the line."""
        return BadInput(f"{self.path}, line {line}: {message}")

    def check_columns(self, line: int, count: int) -> None:
        """Refuses a row of over MAX_COLUMNS cells or fields."""
        if count > MAX_COLUMNS:
            raise self.error(line, f"this row is over the limit of {MAX_COLUMNS:,} columns: keep those of the shape")

    def note(self, line: int, message: str) -> None:
        """Records that something on a line was skipped or ignored."""
        if len(self._notes) >= _MAX_NOTES and message not in self._notes:
            message = "more notes are not shown"
        self._notes.setdefault(message, set()).add(line)

    @property
    def notes(self) -> list[str]:
        """Each distinct note once, with the first line that it applies to and the number of others."""
        return [f"{self.path}, {_describe_lines(lines)}: {message}" for message, lines in self._notes.items()]


class LogFile(InputFile):
    """A trace or a log, which may be gzipped, and is too large to hold. `text` is only its start."""

    def __init__(self, path: Path) -> None:
        self.path, self.text, self._notes = path, "", {}
        with self.stream() as read:
            self.text = read(_HEAD_BYTES)

    @contextlib.contextmanager
    def stream(self) -> Iterator[Callable[[int], str]]:
        """Yields a function that reads up to that many further characters, within the limit on a log's size."""
        too_large = BadInput(f"{self.path} is over the limit of {MAX_LOG_BYTES // 2**30} GiB: record fewer steps")

        def read(count: int) -> str:
            piece = text.read(count)
            if self.text and max(binary.tell(), os.fstat(raw.fileno()).st_size) > MAX_LOG_BYTES:
                raise too_large
            return piece

        try:
            with open(os.path.expanduser(self.path), "rb") as raw:
                binary: Any = gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(b"\x1f\x8b") else raw
                text = io.TextIOWrapper(binary, json.detect_encoding(binary.peek(4)[:4]), errors="replace")
                yield read
        except (OSError, EOFError, zlib.error) as error:
            raise BadInput(
                f"cannot read {self.path} ({getattr(error, 'strerror', '') or error}): check the file"
            ) from error


def _describe_lines(lines: set[int]) -> str:
    return f"line {min(lines)}" + (f" and {len(lines) - 1:,} more" if len(lines) > 1 else "")
