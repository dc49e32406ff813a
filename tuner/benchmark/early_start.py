"""Starts workers before this process has imported torch, so that their imports and its own run side by side."""

import contextlib
import functools
import importlib
import os
import sys
from collections.abc import Iterator, Mapping
from typing import Any

from tuner.benchmark.process import ChildProcess
from tuner.benchmark.spawning import ForkServer
from tuner.importing import import_without_gc
from tuner.program import has_gpu


class SpareWorkers:
    """A compile pool's fork server and one benchmark worker's process, which were started before the device was known.

    Neither opens a device. Each is handed out once, and only if it has the environment that the device asks for.
    """

    def __init__(self) -> None:
        self._environment: dict[str, str] = {}
        self._fork_server: ForkServer | None = None
        self._process: ChildProcess[Any] | None = None

    def start(self, on_gpu: bool) -> None:
        """Start the processes, with the environment of any GPU or with the interpreter's."""
        gpu = {"TRITON_INTERPRET": "0", "PTI_COLLECTION_MODE": os.environ.get("PTI_COLLECTION_MODE", "0")}
        self._environment = gpu if on_gpu else {"TRITON_INTERPRET": "1"}
        self._process = ChildProcess(functools.partial(_load_benchmark_worker, on_gpu), self._environment)
        # The interpreter compiles nothing.
        self._fork_server = _new_fork_server(gpu) if on_gpu else None

    def fork_server(self, environment: Mapping[str, str]) -> ForkServer:
        """Return a server that forks compile workers: the spare one, or else a new one. The caller closes it."""
        if not (self._fork_server and environment.items() <= self._environment.items()):
            return _new_fork_server(environment)
        server, self._fork_server = self._fork_server, None
        return server

    def benchmark_process(self, environment: Mapping[str, str]) -> ChildProcess[Any] | None:
        """Return the spare process, if it can serve. The caller closes it."""
        if not environment.items() <= self._environment.items():
            return None
        process, self._process = self._process, None
        return process

    def close(self) -> None:
        """Stop the processes that nobody has taken."""
        for each in (self._fork_server, self._process):
            if each:
                each.close()
        self._fork_server = self._process = None


@contextlib.contextmanager
def spare_workers(device: str | None) -> Iterator[SpareWorkers]:
    """Start workers for the text of `--device`. There are none for None, or if this process has done its imports."""
    with contextlib.closing(SpareWorkers()) as spare:
        if device is not None and "tuner.benchmark.local" not in sys.modules:
            spare.start(on_gpu=has_gpu() and not device.lower().startswith("cpu"))
        yield spare


def _new_fork_server(environment: Mapping[str, str]) -> ForkServer:
    # With more than one, numpy starts threads as it is imported, and a fork would lose them.
    return ForkServer(_load_compile_worker, {**environment, "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"})


def _load_compile_worker() -> None:
    import_without_gc("tuner.benchmark.compile_worker").preload()


def _load_benchmark_worker(on_gpu: bool) -> None:
    import_without_gc("tuner.benchmark.benchmark_worker")
    if on_gpu:
        importlib.import_module("tuner.backends.nvidia").load_driver()
