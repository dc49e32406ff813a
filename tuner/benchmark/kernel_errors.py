"""Describes an exception from a template's `launch`: its cause, and the file, line and source where it arose."""

import contextlib
import functools
import gc
import inspect
import linecache
import os
import re
import sysconfig
import tempfile
import traceback
from collections.abc import Iterator
from pathlib import Path
from types import FrameType
from typing import IO, Any

import triton
from triton.compiler.errors import CompilationError
from triton.errors import TritonError
from triton.runtime.errors import InterpreterError, OutOfResources

from tuner.backends.base import Call
from tuner.benchmark.host_faults import triton_cache_folder
from tuner.errors import HostFault, describe_error, describe_with_causes
from tuner_db import summarize_error
from tuner_kernels.template import Config

_NOT_THE_KERNEL = ("numpy", "torch", "triton", "tuner")
# These find Triton's tools, build its launchers with the C compiler, and keep its cache. No config is involved.
_HOST_MODULES = ("triton.knobs", "triton.runtime.build", "triton.runtime.cache")


def describe_launch_error(error: BaseException, config: Config) -> str:
    """Return a message in three parts: a line with the cause, the whole error, and a line with its location."""
    details, chain = describe_with_causes(error), list(_chain(error))
    innermost = next((each for each in chain if not _only_wraps(each)), chain[-1])
    if _has_autotuner(error, config):
        cause = "the kernel still has @triton.autotune, which sets the same knobs: remove it, or launch `kernel.fn`"
    elif isinstance(innermost, CompilationError):
        cause = f"{type(innermost).__name__}: {summarize_error(innermost.error_message or '')}".removesuffix(": ")
    else:
        cause = summarize_error(describe_with_causes(innermost))
    lines = [cause, details]
    if not isinstance(error, OutOfResources) and (where := _location(chain)):
        file, line = where
        shown = Path(file).relative_to(Path.cwd()) if Path(file).is_relative_to(Path.cwd()) else file
        lines.append(f"at {shown}:{line}: {linecache.getline(file, line).strip()}")
    elif details != cause:
        lines.append(cause)
    return "\n".join(lines if details != cause else lines[1:])


def check_toolchain(error: Exception, kernel: Any, compile_again: Call) -> None:
    """Raise HostFault if a compile failed because of Triton's cache or tools, and not because of its config.

    If an MLIR pass failed, append its message to `error`, since Triton writes that message only to stderr.
    """
    if isinstance(error, TritonError):
        return
    with tempfile.TemporaryDirectory() as empty, triton.knobs.cache.scope(), _stderr_in_a_file() as printed:
        triton.knobs.cache.dir = empty
        getattr(kernel, "device_caches", {}).clear()
        try:
            compile_again()
        except Exception as again:
            if any(frame.f_globals.get("__name__") in _HOST_MODULES for frame, _ in _frames(again)):
                cause = summarize_error(describe_error(again))
                raise HostFault.of(f"Triton's tools do not work ({cause})", "fix what `tuner doctor` finds") from error
            printed.seek(0)
            if found := re.search(r": error: (.+)", printed.read()):
                error.args = (f"{error}: {found[1]}",)
            return
    cause = summarize_error(describe_error(error))
    raise HostFault.of(
        f"Triton's cache in {triton_cache_folder()} is broken ({cause})", "delete that folder"
    ) from error


@contextlib.contextmanager
def _stderr_in_a_file() -> Iterator[IO[str]]:
    """Send the process's stderr to a temporary file. `redirect_stderr` would miss what native code prints."""
    with tempfile.TemporaryFile("w+", errors="replace") as file:
        saved = os.dup(2)
        os.dup2(file.fileno(), 2)
        try:
            yield file
        finally:
            os.dup2(saved, 2)
            os.close(saved)


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__


def _only_wraps(error: BaseException) -> bool:
    return isinstance(error, CompilationError | InterpreterError) and error.__cause__ is not None


def _frames(error: BaseException) -> list[tuple[FrameType, int]]:
    return list(traceback.walk_tb(error.__traceback__))


def _has_autotuner(error: BaseException, config: Config) -> bool:
    """Return whether the error came through an autotuner that was given knobs of the config."""
    for frame, _ in _frames(error):
        if isinstance(tuner := frame.f_locals.get("self"), triton.runtime.Autotuner):
            given = {*(tuner.nargs or ()), *frame.f_locals.get("kwargs", ())}
            if given & config.keys() & tuner.configs[0].all_kwargs().keys():
                return True
    return False


def _location(chain: list[BaseException]) -> tuple[str, int] | None:
    """Return the innermost file and line that belong to the kernel or its launch, and not to a library."""
    for error in reversed(chain):
        if isinstance(error, CompilationError) and (definition := _definition(error.src)):
            return definition[0], definition[1] + getattr(error.node, "lineno", 1) - 1
        for frame, line in reversed(_frames(error)):
            if not _is_library(frame.f_globals.get("__name__", ""), frame.f_code.co_filename):
                return frame.f_code.co_filename, line
    return None


def _is_library(module: str, file: str) -> bool:
    standard = file.startswith(sysconfig.get_path("stdlib")) and "-packages" not in file
    return standard or module.partition(".")[0] in _NOT_THE_KERNEL


@functools.cache
def _definition(source: str | None) -> tuple[str, int] | None:
    """Return the file and line of the `def` of a jit function. Triton's errors hold only its source."""
    for each in gc.get_objects():
        if issubclass(type(each), triton.JITFunction) and each.src == source:
            file = each.fn.__code__.co_filename
            with contextlib.suppress(OSError):
                lines, first = inspect.getsourcelines(each.fn)
                start = next(at for at, line in enumerate(lines, first) if line.lstrip().startswith("def "))
                return None if _is_library(each.fn.__module__ or "", file) else (file, start)
    return None
