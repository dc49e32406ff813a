"""Reads the sequence lengths that `lengths=FILE` names in an `attn-varlen` shape."""

import itertools
import os
import re
from pathlib import Path

from tuner.errors import BadInput
from tuner.files import read_text
from tuner_kernels.attention.shapes import MAX_SEQUENCES

_MAX_BYTES = 4 * 2**20
_INLINE_LIST = re.compile(r"\d+(/\d+)*")
_WORD = re.compile(r"[^\s,;\[\]\"]+")
# A spreadsheet's word for a missing value is not a heading: skipping it would silently drop a sequence.
_HEADING = re.compile(r"(?!(nan|inf|infinity|null|none|na)$)[^\W\d][\w\ufffd ()-]*", re.IGNORECASE)


def resolve(value: str) -> str:
    """Returns a `lengths` value as a list such as `150/0/70`. A value in any other form is read as a file name."""
    return value if _INLINE_LIST.fullmatch(value) else "/".join(map(str, _read(Path(os.path.expanduser(value)))))


def _read(path: Path) -> list[int]:
    """Reads a JSON list, one number a line, or one line of numbers. A one-line heading may come first."""
    if not os.path.isfile(path):
        raise BadInput(f"lengths={path} is not a file: name one, or list lengths as 150/40/7")
    text = read_text(path, "a JSON list or one number a line", _MAX_BYTES, "list fewer lengths")
    # The margin is for a heading. The shape's own check has the exact limit.
    if next(itertools.islice(_WORD.finditer(text), 2 * MAX_SEQUENCES, None), None):
        raise BadInput(f"{path} is over the limit of {MAX_SEQUENCES:,} lengths: list those of one batch")
    lines = [(number, words) for number, line in enumerate(text.splitlines(), 1) if (words := _WORD.findall(line))]
    if lines and _HEADING.fullmatch(" ".join(lines[0][1])):
        lines.pop(0)
    # In a column of numbers, two words on a line are probably one number with a thousands mark.
    is_column = len(lines) > 1 and not text.lstrip().startswith("[")
    lengths = []
    for number, words in lines:
        if (is_column and len(words) > 1) or not all(re.fullmatch(r"\d{1,20}(\.0{1,2})?", word) for word in words):
            raise BadInput(f"{path}, line {number}: write one whole number a line, with no separators, or a JSON list")
        lengths += [int(word.partition(".")[0]) for word in words]
    if not any(lengths):
        raise BadInput(f"{path} holds no tokens: list at least one length above 0")
    return lengths
