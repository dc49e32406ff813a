"""Recognises the runtime's miss log, $TUNER_MISSES, and removes the unfinished records that a full disk leaves."""

import json
import re

from tuner.workloads.input_file import InputFile

_RECORD = re.compile(r'\{"kernel": "[^"\n]*", "shape": \{[^{}\n]*\}, "count": \d+, "served": "[a-z ]+"\}')
_FIRST_LINE = re.compile(r'\{"kernel": .*"served": "[a-z ]+"\}')
_HEAD_CHARACTERS = 4096


def matches(file: InputFile) -> bool:
    """Returns whether the runtime wrote this file, even if its first record is unfinished."""
    head = file.text[:_HEAD_CHARACTERS].lstrip()
    return bool(_FIRST_LINE.match(head) or (not head.startswith("[") and _RECORD.search(head)))


def drop_unfinished_records(file: InputFile) -> None:
    """Leaves only whole records in the file's text, each on the line that it was on, and notes the other lines."""
    lines = file.text.split("\n")
    for index, line in enumerate(lines):
        if line.strip() and not _RECORD.fullmatch(line) and not _is_json(line):
            # The next record may have been appended to the unfinished one.
            lines[index] = " ".join(_RECORD.findall(line))
            file.note(index + 1, "skipped an unfinished record")
    file.text = "\n".join(lines)


def _is_json(line: str) -> bool:
    try:
        json.loads(line)
    except (ValueError, RecursionError):
        return False
    return True
