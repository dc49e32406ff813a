"""A user's input file while it is being read, and the rows that the format readers find in it."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tuner.errors import BadInput
from tuner.files import read_text

MAX_BYTES = 16 * 2**20
MAX_LINES = 500_000
MAX_COLUMNS = 1000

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


def _describe_lines(lines: set[int]) -> str:
    return f"line {min(lines)}" + (f" and {len(lines) - 1:,} more" if len(lines) > 1 else "")
