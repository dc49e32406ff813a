"""Writes the miss log, $TUNER_MISSES: a JSON Lines file of untuned shapes, which `tuner search --shapes` reads."""

import contextlib
import json
import os
import warnings
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from tuner_kernels.template import Shape

_VARIABLE = "TUNER_MISSES"
_MAX_BYTES = 8 * 2**20

_MAX_GROUPS = 16384
# A worker process is often ended without its exit handlers, so it logs this many of its first misses one by one.
_UNBUFFERED_IN_WORKER = 256

_failed_paths: set[str] = set()
_groups: dict[Hashable, "MissGroup"] = {}
_unbuffered = 0


@dataclass(slots=True, eq=False)
class MissGroup:
    """Counts the misses of shapes that one row would serve, and logs them under the first of those shapes."""

    path: str
    kernel: str
    shape: Shape
    served: str
    logged: int = 0
    pending: int = 0

    def add(self, calls: int) -> None:
        """Count calls, and log whenever the total has doubled. A process that is killed has then logged over half."""
        self.pending += calls
        if self.pending >= self.logged or _unbuffered:
            self.flush()

    def flush(self) -> None:
        """Log the calls that have not been."""
        global _unbuffered
        if self.pending:
            append(self.path, self.kernel, self.shape, self.pending, self.served)
            self.logged, self.pending, _unbuffered = self.logged + self.pending, 0, max(_unbuffered - 1, 0)


def group_of(kernel: str, shape: Shape, served: str, length_keys: Sequence[str]) -> MissGroup | None:
    """Return the group that counts a shape's misses, or None if there is no log.

    Shapes share one if their lengths round up to the same powers of two, and all else is equal.
    """
    if not (path := current_path()):
        return None
    rounded = ((name, (value - 1).bit_length() if name in length_keys else value) for name, value in shape.items())
    if (key := (path, kernel, served, *rounded)) not in _groups and len(_groups) >= _MAX_GROUPS:
        _groups.pop(next(iter(_groups))).flush()
    return _groups.setdefault(key, MissGroup(path, kernel, dict(shape), served))


def flush() -> None:
    """Log every call that has been counted."""
    for group in _groups.copy().values():
        group.flush()


def start_worker() -> None:
    """Start counting anew in a child process."""
    global _unbuffered
    _unbuffered = _UNBUFFERED_IN_WORKER
    for group in _groups.values():
        group.logged = group.pending = 0


def forget() -> None:
    """Drop the groups, as if the process had just started."""
    _groups.clear()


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
