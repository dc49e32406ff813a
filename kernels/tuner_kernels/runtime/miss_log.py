"""Writes the miss log, $TUNER_MISSES: a JSON Lines file of untuned shapes, which `tuner search --shapes` reads."""

import contextlib
import json
import os
import warnings

from tuner_kernels.template import Shape

_VARIABLE = "TUNER_MISSES"
_MAX_BYTES = 8 * 2**20

_failed_paths: set[str] = set()


def current_path() -> str | None:
    """Return the log's absolute path, or None if there is to be no log."""
    if not (path := os.environ.get(_VARIABLE)):
        return None
    if not os.path.isabs(path):
        # Storing it keeps the log in one place after a chdir, also for the processes that this one starts.
        with contextlib.suppress(OSError):
            path = os.environ[_VARIABLE] = os.path.abspath(os.path.expanduser(path))
    return path


def append(path: str, kernel: str, shape: Shape, count: int, served: str) -> None:
    """Append a record. If that fails it warns once and stops logging, because a log must not stop a server."""
    if path in _failed_paths:
        return
    record = json.dumps({"kernel": kernel, "shape": shape, "count": count, "served": served}, default=str)
    try:
        # One unbuffered write in append mode, so that many processes can share the file.
        with open(path, "a+b", buffering=0) as file:
            if (size := os.fstat(file.fileno()).st_size) > _MAX_BYTES:
                raise OSError(f"it is over {_MAX_BYTES // 2**20} MiB")
            # A write to a full disk may have left the last line unfinished.
            unfinished = size > 0 and os.pread(file.fileno(), 1, size - 1) != b"\n"
            line = b"\n" * unfinished + f"{record}\n".encode()
            if file.write(line) < len(line):
                raise OSError("the disk is full")
    except OSError as error:
        _failed_paths.add(path)
        warnings.warn(f"Untuned shapes are not logged to {path} ({error}): change {_VARIABLE}.", stacklevel=2)


# A relative path counts from the folder in which the program imported this library.
current_path()
