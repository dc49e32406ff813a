"""Reads text however it was saved, and writes files whole or not at all."""

import json
import os
import shutil
import uuid
from pathlib import Path

from tuner.errors import BadInput

_PACKED = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x1f\x8b", b"PAR1")
_INVISIBLE = dict.fromkeys(map(ord, "\ufeff\u200b\u200e\u200f\x1a"))


def read_text(path: Path, formats: str, most_bytes: int, shorten: str) -> str:
    """`formats` and `shorten` are the mends for a file that is not text, and for one that is too large."""
    try:
        # A pipe has no size to ask for.
        with path.expanduser().open("rb") as file:
            content = file.read(most_bytes + 1)
    except OSError as error:
        raise BadInput(f"cannot read {path} ({error.strerror}): name a file") from error
    if len(content) > most_bytes:
        raise BadInput(f"{path} is over the limit of {most_bytes // 2**20} MiB: {shorten}")
    encoding = json.detect_encoding(content)
    try:
        text = content.decode(encoding)
    except UnicodeDecodeError:
        # Excel's plain CSV. A character that is lost can only spoil a value, never change it to another.
        text = content.decode("cp1252" if encoding == "utf-8" else encoding, errors="replace")
    text = text.rstrip("\0")
    if content.startswith(_PACKED) or "\0" in text:
        raise BadInput(f"{path} is not a text file: unpack it, or save it as {formats}")
    return text.translate(_INVISIBLE).replace("\r\n", "\n").replace("\r", "\n")


def write_atomically(path: Path, text: str) -> None:
    # Resolved, so that a link keeps pointing at the table.
    target = path.resolve()
    scratch = target.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with scratch.open("x", encoding="utf-8") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, scratch)
        scratch.replace(target)
    except OSError as error:
        raise BadInput(f"cannot write {path} ({error.strerror}): choose another --out") from error
    finally:
        if scratch.exists():
            scratch.unlink()
