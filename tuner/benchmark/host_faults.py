"""Tells a fault of the host, such as a full disk, from a config's own failure. It imports neither torch nor Triton."""

import errno
import os
import re
import tempfile
from pathlib import Path

from tuner.benchmark import host_limits
from tuner.errors import HostFault
from tuner_db import Outcome

OUT_OF_MEMORY = re.compile(
    r"out of memory|OutOfMemory|MemoryError|bad_alloc|Can(not|'t) allocate|OUT_OF_\w*MEMORY", re.IGNORECASE
)
DEVICE_MEMORY = re.compile(r"(CUDA|HIP|XPU)\b.*out of memory|OUT_OF_DEVICE_MEMORY")

# Python, ptxas, ocloc and LLVM all quote these in the C library's words.
_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EACCES, errno.EIO, errno.EMFILE, errno.ENFILE)
_SYSTEM_ERROR = re.compile(rf"^.*({'|'.join(map(os.strerror, _ERRNOS))}).*$", re.MULTILINE)
# No compile writes this much.
_PROBE_BYTES = 4 * 2**20

# The figures in the message of torch's CUDA and XPU allocators.
_SIZE = r"([\d.]+) (bytes|KiB|MiB|GiB)"
_CAPACITY = re.compile(rf"Tried to allocate {_SIZE}.*total capacity of {_SIZE}", re.DOTALL)
_OWN_USE = re.compile(rf"{_SIZE} is (?:allocated|reserved) by PyTorch")
_WHOLE_PROCESS = re.compile(rf"this process has {_SIZE}")
_FREE = re.compile(rf"of which {_SIZE} is free")
_ALLOWED = re.compile(rf"{_SIZE} allowed")
_UNITS = {"bytes": 1, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30}
# The share of memory that one process can use. The driver's context and fragmentation take the rest.
_USABLE_SHARE = 0.9
# An allocation can fail with a little more than its size free, since the allocator and the driver round it up.
_ALLOCATOR_SLACK = 256 * 2**20


def is_system_error(message: str) -> bool:
    """Return whether an error's text names a failure of the file system, which no config causes."""
    return bool(_SYSTEM_ERROR.search(message))


def check_files(outcome: Outcome) -> None:
    """Raise HostFault if a config failed because files could not be written or read."""
    if outcome.status not in ("invalid", "crash"):
        return
    if found := _SYSTEM_ERROR.search(outcome.message):
        raise HostFault.of(f"a worker cannot use its files ({found[0].strip()})", "free space or fix the permissions")
    # A compiler that cannot write its output does not always say why.
    for folder in (triton_cache_folder(), Path(tempfile.gettempdir())) if outcome.phase == "compile" else ():
        try:
            folder.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryFile(dir=folder) as file:
                os.posix_fallocate(file.fileno(), 0, _PROBE_BYTES)
        except OSError as error:
            raise HostFault.of(
                f"the compiler cannot write to {folder} ({error.strerror})",
                "free space, or set TRITON_CACHE_DIR and TMPDIR",
            ) from error


def check_host_memory() -> None:
    """Raise HostFault if the host is still short of memory, now that the worker which ran out of it has ended."""
    for index, (total, available) in enumerate(host_limits.memory()):
        if available < (1 - _USABLE_SHARE) * total:
            owner, fix = ("this container or job", "raise its limit") if index else ("the host", "free some")
            raise HostFault.of(f"{owner} has only {available / 2**30:.1f} GiB of memory free", fix)


def check_device_memory(message: str, total: int, held_by_others: int) -> None:
    """Raise HostFault if an out-of-memory error would not have happened on a device that no other process used.

    torch's message says how much this process needed. For any other, the fault is the host's if others hold over half.
    """
    if found := _CAPACITY.search(message):
        wanted, usable = _bytes(*found.group(1, 2)), _USABLE_SHARE * _bytes(*found.group(3, 4))
        needed = wanted + max(_total(_OWN_USE, message), _total(_WHOLE_PROCESS, message))
        # An allocation that fits the free memory has met another limit, such as an Intel card's on one allocation.
        lacks_room = _total(_FREE, message) < wanted + _ALLOCATOR_SLACK
        others_at_fault = lacks_room and needed < min(usable, _total(_ALLOWED, message) or usable)
    else:
        others_at_fault = held_by_others > total / 2
    if others_at_fault:
        raise device_is_full()


def device_is_full() -> HostFault:
    """Return the error for a device whose memory another process holds."""
    return HostFault.of("the device is out of memory, because another process holds it", "free it")


def triton_cache_folder() -> Path:
    """Return the folder in which Triton keeps its compiled kernels."""
    return Path(
        os.environ.get("TRITON_CACHE_DIR") or Path(os.environ.get("TRITON_HOME") or Path.home(), ".triton/cache")
    )


def _total(pattern: re.Pattern[str], message: str) -> float:
    # A message with its causes may quote the same figure twice.
    return sum(_bytes(*match.groups()) for match in {match[0]: match for match in pattern.finditer(message)}.values())


def _bytes(number: str, unit: str) -> float:
    return float(number) * _UNITS[unit]
