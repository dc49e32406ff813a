"""Keeps a worker running, and decides whether a failure is the config's fault."""

import dataclasses
import re
import signal
import threading
from collections.abc import Callable, Mapping
from typing import Any

from tuner.errors import TunerError
from tuner.measure.worker import Worker, WorkerLost
from tuner_db import Outcome

# Compiled kernels pile up in a process, so a worker is replaced before that can matter.
_JOBS_PER_WORKER = 5000
_EXHAUSTED = re.compile(r"out of memory|OutOfMemory|MemoryError|bad_alloc|Cannot allocate|OUT_OF_\w*MEMORY", re.I)


class Station:
    """Serves one thread at a time; `close` may come from any."""

    def __init__(self, make_server: Callable[..., Any], environment: Mapping[str, str]) -> None:
        self._recipe = make_server, environment
        self._lock = threading.Lock()
        self._closed = False
        self._worker = Worker(*self._recipe)
        self._jobs = 0

    def ask(self, method: str, *args: Any, timeout_s: float) -> Any:
        """A call that involves no config, so that losing the worker fails the whole job."""
        try:
            return self._live_worker().call(method, *args, timeout_s=timeout_s, phase=method)
        except WorkerLost as error:
            raise TunerError(f"could not {method}: {error}") from error

    def attempt(self, method: str, *args: Any, timeout_s: float, phase: str, first: Callable[[], object]) -> Any:
        """The method's result, or the Outcome of its failure. `first` readies a worker, outside the deadline."""
        while True:
            first()
            worker = self._live_worker()
            used, self._jobs = self._jobs > 0, self._jobs + 1
            try:
                result = worker.call(method, *args, timeout_s=timeout_s, phase=phase)
                exhausted = False
            except WorkerLost as lost:
                if self._closed:
                    raise TunerError("the search has ended") from lost
                result = Outcome("timeout" if lost.timed_out else "crash", lost.phase, str(lost))
                # That is what the kernel sends when memory runs out.
                exhausted = lost.signal == signal.SIGKILL
            failed = isinstance(result, Outcome) and result.status != "ok"
            exhausted |= failed and bool(_EXHAUSTED.search(result.message))
            if (failed and result.status == "crash") or (exhausted and used) or self._jobs >= _JOBS_PER_WORKER:
                worker.close()
            # Memory that ran out in a used worker may have gone to earlier configs: only a fresh one can tell.
            if not (exhausted and used):
                return dataclasses.replace(result, timeout_s=timeout_s) if isinstance(result, Outcome) else result

    def interrupt(self) -> None:
        """Ends the call in progress, from any thread. The next one gets a new worker."""
        self._worker.close()

    def close(self) -> None:
        with self._lock:
            self._closed = True
        self._worker.close()

    def _live_worker(self) -> Worker:
        with self._lock:
            if self._closed:
                raise TunerError("the search has ended")
            if self._worker.closed:
                self._worker, self._jobs = Worker(*self._recipe), 0
            return self._worker
