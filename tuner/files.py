"""Reads users' text files, and writes output files atomically."""

import contextlib
import json
import os
import re
import shutil
import signal
import threading
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

from tuner.errors import BadInput

# What a non-ASCII character becomes if the file is not Unicode, as Excel's plain CSV is not.
UNDECODABLE = "\ufffd"

# The first bytes of zip (xlsx), xls, gzip and Parquet files.
_BINARY_SIGNATURES = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x1f\x8b", b"PAR1")
# BOMs left by concatenating files, zero-width characters from copy and paste, and DOS's end-of-file mark.
_INVISIBLE = dict.fromkeys(map(ord, "\ufeff\u200b\u200e\u200f\x1a"))

# What the start of each kind of output file holds, also after a formatter or a spreadsheet has saved it.
_OUTPUT_PATTERNS = {
    "table": r'(?ms)^FORMAT = \d+$.*^SETUPS = |\A\s*\{\s*"format": ?\d+,\s*"(setups|rows)"',
    "report": r"<title>Tuning report</title>|\A\W*kernel\W+shape\W+device\W+marks\W"
    r'|\A\s*\{\s*"report": ?"(summary|comparison)"',
    "landscape": r"\A\W*shape\W+status\W+us\W",
}
_OUTPUT_HEAD_BYTES = 4096
_MAX_JSON_DEPTH = 100


def read_text(path: Path, formats: str, max_bytes: int, size_advice: str) -> str:
    """Returns the text of a user's file, with `\\n` line ends, or raises BadInput.

    The error for a binary file suggests saving it as `formats`. The one for an oversize file ends in `size_advice`.
    """
    try:
        # A pipe has no size, so read one byte past the limit.
        with open(os.path.expanduser(path), "rb") as file:
            content = file.read(max_bytes + 1)
    except OSError as error:
        raise BadInput(f"cannot read {path} ({error.strerror}): name a file") from error
    if len(content) > max_bytes:
        raise BadInput(f"{path} is over the limit of {max_bytes // 2**20} MiB: {size_advice}")
    text = content.decode(json.detect_encoding(content), errors="replace").rstrip("\0")
    if content.startswith(_BINARY_SIGNATURES) or "\0" in text:
        raise BadInput(f"{path} is not a text file: unpack it, or save it as {formats}")
    return text.translate(_INVISIBLE).replace("\r\n", "\n").replace("\r", "\n")


def check_depth(value: Any, where: str) -> None:
    """Raises BadInput for parsed JSON so deep that printing or comparing it could overflow the stack."""
    level = [value]
    for _ in range(_MAX_JSON_DEPTH + 1):
        containers = (each for each in level if isinstance(each, dict | list | tuple))
        if not (level := [x for each in containers for x in (each.values() if isinstance(each, dict) else each)]):
            return
    raise BadInput(f"{where}: this JSON is nested too deeply: give at most {_MAX_JSON_DEPTH} levels")


def check_replaceable(path: Path, kind: Literal["table", "report", "landscape"]) -> None:
    """Raises BadInput if `path` cannot be written, or is a file of another kind than this output."""
    folder = os.path.dirname(os.path.realpath(path))
    if not (os.path.isdir(folder) and os.access(folder, os.W_OK | os.X_OK)):
        raise BadInput(f"cannot write {path} ({folder} is not a folder that you may write in): choose another --out")
    try:
        if not path.is_file():
            return
        with path.open("rb") as file:
            head = file.read(_OUTPUT_HEAD_BYTES).decode("utf-8-sig", errors="replace").replace("\r", "")
    except OSError as error:
        raise BadInput(f"cannot read {path} ({error.strerror}): choose another --out") from error
    if head and not re.search(_OUTPUT_PATTERNS[kind], head):
        raise BadInput(f"{path} exists, and is not a {kind} that tuner wrote: choose another --out, or delete it")


def write_atomically(path: Path, text: str) -> None:
    """Replaces a file's content in one step, so that a failure or a concurrent reader never sees half of it."""
    # Resolve symlinks, so that the file they point to is replaced and they survive.
    target = Path(os.path.realpath(path))
    scratch = target.with_name(f".{uuid.uuid4().hex}.tmp")
    with _termination_deferred():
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
            with contextlib.suppress(OSError):
                scratch.unlink()


@contextlib.contextmanager
def _termination_deferred() -> Iterator[None]:
    """Delays SIGTERM and SIGHUP until the block ends. Their default action would skip its `finally` clauses."""
    # Only the main thread may set handlers, and a program's own are left alone.
    numbers = (signal.SIGTERM, signal.SIGHUP) if threading.current_thread() is threading.main_thread() else ()
    deferred, received = [number for number in numbers if signal.getsignal(number) == signal.SIG_DFL], []
    for number in deferred:
        signal.signal(number, lambda caught, _: received.append(caught))
    try:
        yield
    finally:
        for number in deferred:
            signal.signal(number, signal.SIG_DFL)
        if received:
            signal.raise_signal(received[0])
