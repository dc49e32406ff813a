"""Writes output files whole or not at all."""

import os
import shutil
import uuid
from pathlib import Path

from tuner.errors import BadInput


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
