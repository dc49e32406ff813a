"""A file's text, whatever it was saved as, and the rows that a reader finds in it."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from tuner.errors import BadInput
from tuner.files import read_text

MOST_BYTES = 16 * 2**20
MOST_LINES = 500_000

_SHORTEN = "list each shape once, with a count"

Pairs = Sequence[tuple[str, Any]]


class Row(NamedTuple):
    line: int
    # Named as the file's author chose: shape keys, a kernel, a count, and whatever else was worth recording.
    fields: Pairs = ()
    # These can only be shape keys. Text is read as --shape is.
    shape: Pairs | str = ()
    delimiter: str = ""


class Source:
    def __init__(self, path: Path) -> None:
        self.path, self.text = path, _text(path)
        self._remarks: dict[str, _Lines] = {}

    def error(self, line: int, message: object) -> BadInput:
        return BadInput(f"{self.path}, line {line}: {message}")

    def remark(self, line: int, message: str) -> None:
        """Records what was passed over. Each message is told once, with its first line."""
        lines = self._remarks.setdefault(message, _Lines(line, line))
        lines.more += line != lines.last
        lines.last = line

    @property
    def notes(self) -> list[str]:
        return [f"{self.path}, {lines}: {message}" for message, lines in self._remarks.items()]


@dataclass
class _Lines:
    first: int
    last: int
    more: int = 0

    def __str__(self) -> str:
        return f"line {self.first}" + (f" and {self.more:,} more" if self.more else "")


def _text(path: Path) -> str:
    text = read_text(path, "CSV or JSON", MOST_BYTES, _SHORTEN)
    if text.count("\n") > MOST_LINES:
        raise BadInput(f"{path} is over the limit of {MOST_LINES:,} lines: {_SHORTEN}")
    return text
