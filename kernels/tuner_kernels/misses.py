"""$TUNER_MISSES: a JSON Lines file of untuned shapes, which `tuner search --shapes` reads."""

import json
import os
import warnings

from tuner_kernels.template import Shape

_MOST_BYTES = 8 * 2**20

_given_up: set[str] = set()


def wanted() -> str | None:
    return os.environ.get("TUNER_MISSES") or None


def append(path: str, kernel: str, shape: Shape, count: int, served: str) -> None:
    """Never raises: a log must not stop a server."""
    if path in _given_up:
        return
    line = json.dumps({"kernel": kernel, "shape": shape, "count": count, "served": served}, default=str)
    try:
        # One unbuffered write to a file opened for appending, so that many processes can share it.
        with open(os.path.expanduser(path), "ab", buffering=0) as file:
            if os.fstat(file.fileno()).st_size > _MOST_BYTES:
                raise OSError(f"it is over {_MOST_BYTES // 2**20} MiB")
            file.write(f"{line}\n".encode())
    except OSError as error:
        _given_up.add(path)
        warnings.warn(f"Untuned shapes are not logged to {path} ({error}): change TUNER_MISSES.", stacklevel=2)
