"""A child process that serves method calls, and can be killed at any moment with all that it started."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Mapping
from multiprocessing import Pipe
from typing import Any

from tuner.errors import TunerError

START_TIMEOUT_S = 600
_LOG_TAIL_BYTES = 1500


class WorkerLost(Exception):
    """The child died or overran, and is gone."""

    def __init__(self, message: str, *, phase: str, timed_out: bool = False, signal: int = 0) -> None:
        super().__init__(message)
        self.phase = phase
        self.timed_out = timed_out
        self.signal = signal  # that killed it, if one did


class Worker:
    """The child calls `make_server(report)`, and then that object's methods. `report(phase)` restarts the deadline."""

    def __init__(self, make_server: Callable[..., Any], environment: Mapping[str, str]) -> None:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 - lives as long as the child
        self._closing = threading.Lock()
        # The guard leads the child's process group. Its input ends when this process does, even by kill -9, and
        # it then kills the group: a child stuck in native code could not be trusted to.
        self._guard = subprocess.Popen(["/bin/sh", "-c", "read _; kill -9 0"], stdin=subprocess.PIPE, process_group=0)
        self._pipe, theirs = Pipe()
        with theirs:
            self._child = subprocess.Popen(
                [sys.executable, "-P", "-u", "-m", "tuner.measure.child", str(theirs.fileno())],
                env={**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)), **environment},
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                pass_fds=[theirs.fileno()],
                process_group=self._guard.pid,
            )
        self._pipe.send(make_server)
        self._started = False
        self.closed = False

    def call(self, method: str, *args: Any, timeout_s: float, phase: str) -> Any:
        """Raises WorkerLost, or TunerError if the method raised. Start-up does not count against the deadline."""
        if not self._started:
            try:
                self._answer(START_TIMEOUT_S, "start-up")
            except WorkerLost as error:
                raise TunerError(f"a worker could not start: {error}") from error
            self._started = True
        with contextlib.suppress(OSError):
            self._log.truncate(0)
            self._log.seek(0)
            self._pipe.send((method, args))
        return self._answer(timeout_s, phase)

    def close(self) -> None:
        """Safe from any thread: a call in progress ends with WorkerLost."""
        with self._closing:
            if not self.closed:
                self.closed = True
                os.killpg(self._guard.pid, signal.SIGKILL)
                self._guard.communicate()
                # A process held by a hung driver outlives SIGKILL for a while.
                with contextlib.suppress(subprocess.TimeoutExpired):
                    self._child.wait(30)

    def _answer(self, timeout_s: float, phase: str) -> Any:
        while True:
            try:
                if not self._pipe.poll(timeout_s):
                    self.close()
                    raise WorkerLost(f"its {phase} took more than {timeout_s:g} s", phase=phase, timed_out=True)
                kind, value = self._pipe.recv()
            except (EOFError, OSError) as error:
                raise self._death(phase) from error
            if kind == "result":
                return value
            if kind == "error":
                raise value
            phase = value

    def _death(self, phase: str) -> WorkerLost:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._child.wait(5)
        self.close()
        code = self._child.returncode or 0
        how = f"was killed by signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"exited with status {code}"
        self._log.seek(0)
        said = self._log.read()[-_LOG_TAIL_BYTES:].decode(errors="replace")
        return WorkerLost(f"the worker {how}\n{said}".strip(), phase=phase, signal=max(-code, 0))

    def __del__(self) -> None:
        self._log.close()
