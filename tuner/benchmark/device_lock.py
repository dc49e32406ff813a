"""Keeps two searches on one host from timing on the same device at once."""

import fcntl
import logging
import os
import re
import threading
import time
from pathlib import Path

from tuner.benchmark.process import SearchEnded
from tuner.errors import TunerError

log = logging.getLogger(__name__)

# Not $TMPDIR, which differs between the users who must see each other's locks.
FOLDER = Path("/tmp")
_POLL_S = 0.1


class DeviceLock:
    """A file lock on a device, which the system releases however this process ends. With no `uid` it does nothing."""

    def __init__(self, uid: str, label: str) -> None:
        self._path = FOLDER / f"tuner-device-{re.sub(r'[^A-Za-z0-9]+', '-', uid)}.lock" if uid else None
        self._label = label
        self._file: int | None = None
        self._released = threading.Event()
        self._acquiring = threading.Lock()

    def acquire(self) -> float:
        """Wait for the lock unless it is held already, and return how many seconds that took."""
        start = time.monotonic()
        with self._acquiring:
            if self._path is None or self._file is not None:
                return 0.0
            file, warned = self._open(self._path), False
            while not self._released.is_set():
                try:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    if not warned:
                        log.warning("Waiting for %s, which another search is using.", self._label)
                    warned = not self._released.wait(_POLL_S)
                else:
                    self._file = file
                    return time.monotonic() - start
            os.close(file)
            raise SearchEnded

    def release(self) -> None:
        """Release the lock for good. This is safe from any thread, and ends a wait in progress."""
        self._released.set()
        with self._acquiring:
            if self._file is not None:
                os.close(self._file)
                self._file = None

    def _open(self, path: Path) -> int:
        try:
            # In a sticky folder, O_CREAT alone is refused on another user's file.
            file = os.open(path, os.O_RDONLY | os.O_CREAT | os.O_EXCL)
            os.fchmod(file, 0o444)
            return file
        except FileExistsError:
            return os.open(path, os.O_RDONLY | os.O_NOFOLLOW)
        except OSError as error:
            raise TunerError(
                f"cannot lock {self._label} in {path} ({error.strerror}): make {FOLDER} writable"
            ) from error
