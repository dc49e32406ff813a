"""A file's text, whatever it was saved as, and the rows that a reader finds in it."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from tuner.errors import BadInput

MOST_BYTES = 16 * 2**20
MOST_LINES = 500_000

_PACKED = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x1f\x8b", b"PAR1")
_INVISIBLE = dict.fromkeys(map(ord, "\ufeff\u200b\u200e\u200f\x1a"))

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
    try:
        # A pipe has no size to ask for.
        with path.expanduser().open("rb") as file:
            content = file.read(MOST_BYTES + 1)
    except OSError as error:
        raise BadInput(f"cannot read {path} ({error.strerror}): name a file") from error
    if len(content) > MOST_BYTES:
        raise BadInput(f"{path} is over the limit of {MOST_BYTES // 2**20} MiB: list each shape once, with a count")
    encoding = json.detect_encoding(content)
    try:
        text = content.decode(encoding)
    except UnicodeDecodeError:
        # Excel's plain CSV. A character that is lost can only spoil a value, never change it to another.
        text = content.decode("cp1252" if encoding == "utf-8" else encoding, errors="replace")
    text = text.rstrip("\0")
    if content.startswith(_PACKED) or "\0" in text:
        raise BadInput(f"{path} is not a text file: unpack it, or save it as CSV or JSON")
    text = text.translate(_INVISIBLE).replace("\r\n", "\n").replace("\r", "\n")
    if text.count("\n") > MOST_LINES:
        raise BadInput(f"{path} is over the limit of {MOST_LINES:,} lines: list each shape once, with a count")
    return text
