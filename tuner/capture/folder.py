"""The folder that a capture is kept in. It imports neither torch nor Triton.

    capture.json        the format, and the options that the program's processes record with
    ID/launch.json      one kernel and key: a `Launch`. It is written last, so a folder without it is incomplete
    ID/call.pkl         the kernel's code, its arguments, and each config's grid and hook
    ID/0.bin, ...       the bytes of each storage before the launch
    ID/calls            one byte for each call, which all processes append to
    ID/skipped          in place of the others, why the launch was not recorded

The format is internal: a capture is read by the release that wrote it.
"""

import dataclasses
import fnmatch
import json
import os
import re
import shutil
import stat
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tuner.errors import BadInput

OPTIONS_FILE, LAUNCH_FILE, CALL_FILE, CALLS_FILE, SKIPPED_FILE = (
    "capture.json",
    "launch.json",
    "call.pkl",
    "calls",
    "skipped",
)
MAX_BYTES = 16 * 2**30
MAX_LAUNCHES = 10_000
ID_DIGITS = 16

FOLDER_VARIABLE = "TUNER_CAPTURE"
_FORMAT = 1


@dataclass(frozen=True)
class CaptureOptions:
    """What to record."""

    patterns: Sequence[str] = ()  # of kernels' names; with none, every kernel
    max_bytes: int = MAX_BYTES
    settings: Mapping[str, Sequence[str]] = field(default_factory=dict)  # --set, whose configs need grids too
    plain_kernels: bool = True  # whether to record kernels that have no autotuner
    program: str = ""  # its name in reports


@dataclass(frozen=True)
class Storage:
    """The memory behind one or more tensor arguments."""

    name: str  # of the first argument that uses it
    dtype: str
    nbytes: int


@dataclass(frozen=True)
class Launch:
    """The first launch of one kernel with one key."""

    kernel: str
    version: str
    shape: dict[str, Any]
    autotuned: bool
    uses_dot: bool
    storages: list[Storage]
    listed: list[dict[str, Any]]  # the library's configs after its own pruning, or the launch's own options
    recorded: list[dict[str, Any]]  # every config whose grid is known: those, and the widened ones
    python: str = f"{sys.version_info.major}.{sys.version_info.minor}"
    # These two are filled in on reading.
    folder: str = ""
    calls: int = 0

    @property
    def nbytes(self) -> int:
        return sum(storage.nbytes for storage in self.storages)


def create(folder: Path, options: CaptureOptions) -> None:
    """Make an empty capture that only its owner can read. It replaces an earlier capture, and nothing else."""
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if any(folder.iterdir()) and _stored_options(folder) is None:
            raise BadInput(f"{folder} is not empty, and is not a capture: choose another --out")
        folder.chmod(0o700)
        for launch in launch_folders(folder):
            shutil.rmtree(launch)
        write_private(folder / OPTIONS_FILE, json.dumps({"tuner_capture": _FORMAT, **dataclasses.asdict(options)}))
    except OSError as error:
        raise BadInput(f"cannot write a capture to {folder} ({error.strerror}): choose another --out") from error


def read_options(folder: Path) -> CaptureOptions:
    """Return the options of a capture. Raise BadInput if the folder is none, or if others could have changed it."""
    if (stored := _stored_options(folder)) is None:
        raise BadInput(f"{folder} is not a capture: make one with `tuner capture --out {folder} -- COMMAND`")
    if stored.pop("tuner_capture") != _FORMAT:
        raise BadInput(f"{folder} was captured by another release of tuner: capture it again")
    status = folder.stat()
    if status.st_uid != os.geteuid() or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        raise BadInput(f"{folder} holds code to run, and others can change it: use a capture that only you can write")
    try:
        return CaptureOptions(**stored)
    except TypeError as error:
        raise _damaged(folder, error) from error


def read_launches(folder: Path) -> list[Launch]:
    """Return the complete launches of a capture, in the order in which they were recorded."""
    read_options(folder)
    files = [each / LAUNCH_FILE for each in launch_folders(folder) if (each / LAUNCH_FILE).exists()]
    return [read_launch(file.parent) for file in sorted(files, key=lambda file: (file.stat().st_mtime_ns, file))]


def read_launch(folder: Path) -> Launch:
    """Return the launch in one folder of a capture."""
    try:
        fields = json.loads((folder / LAUNCH_FILE).read_bytes())
        fields["storages"] = [Storage(**each) for each in fields["storages"]]
        launch = Launch(**fields | {"folder": str(folder.absolute()), "calls": (folder / CALLS_FILE).stat().st_size})
        if any(storage_file(folder, at).stat().st_size != each.nbytes for at, each in enumerate(launch.storages)):
            raise ValueError("a file is cut short")
    except (OSError, KeyError, TypeError, ValueError, RecursionError) as error:
        raise _damaged(folder, error) from error
    return launch


def skipped_launches(folder: Path) -> list[str]:
    """Return a line for each kernel that has a launch which was not recorded, with the reason."""
    files = [each / SKIPPED_FILE for each in launch_folders(folder)]
    return sorted({file.read_text() for file in files if file.exists()})


def matches(kernel: str, patterns: Sequence[str]) -> bool:
    """Return whether `--kernel` selects a kernel: some part of its name fits a shell-style pattern, in any case."""
    return not patterns or any(fnmatch.fnmatchcase(kernel.lower(), f"*{each.lower()}*") for each in patterns)


def launch_folders(folder: Path) -> list[Path]:
    """Return the folders of a capture's launches, complete or not."""
    return [each for each in folder.iterdir() if re.fullmatch(f"[0-9a-f]{{{ID_DIGITS}}}", each.name) and each.is_dir()]


def storage_file(folder: Path, index: int) -> Path:
    """Return the file of a launch's storage."""
    return folder / f"{index}.bin"


def write_private(path: Path, content: Any, mode: str = "wb") -> None:
    """Write text or a buffer to a file that only its owner can read."""
    with open(path, mode, opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        file.write(content.encode() if isinstance(content, str) else content)


def _stored_options(folder: Path) -> dict[str, Any] | None:
    try:
        stored = json.loads((folder / OPTIONS_FILE).read_bytes())
    except (OSError, ValueError, RecursionError):
        return None
    return stored if isinstance(stored, dict) and "tuner_capture" in stored else None


def _damaged(folder: Path, error: Exception) -> BadInput:
    return BadInput(f"the capture is damaged in {folder} ({error}): capture it again")
