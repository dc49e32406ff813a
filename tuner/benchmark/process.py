"""Runs an object in a child process, so that a crash or a hang in it cannot take the search down.

The object's methods are called through a typed proxy:

    child = ChildProcess(functools.partial(CompileWorker, "gemm"))
    child.proxy(timeout_s=60).compile(config, shared_limit)
"""

import contextlib
import dataclasses
import functools
import os
import resource
import signal
import subprocess
import tempfile
import threading
import traceback
from collections.abc import Callable, Mapping
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from types import MappingProxyType
from typing import Any, Generic, TypeVar, cast

from tuner.benchmark import host_faults
from tuner.benchmark.spawning import ForkServer, ProcessGroup, spawn
from tuner.errors import TunerError, describe_error
from tuner_db import Outcome

W = TypeVar("W")  # the class of the object in the child
T = TypeVar("T")

# More environment variables for a new interpreter, or the server to fork from.
Origin = Mapping[str, str] | ForkServer

START_TIMEOUT_S = 600
_LOG_TAIL_BYTES = 1500
# Compiled kernels pile up in a process, so a worker is replaced before that can matter.
_MAX_TRIALS_PER_PROCESS = 5000

_parent: Connection | None = None  # set in a child


class WorkerLost(Exception):
    """The child process died, or was killed for passing its deadline."""

    def __init__(self, message: str, *, phase: str, timed_out: bool = False, signal: int = 0) -> None:
        super().__init__(message)
        self.phase = phase
        self.timed_out = timed_out
        self.signal = signal  # that killed it, if one did


class SearchEnded(TunerError):
    """Raised in a thread whose worker or device was closed by another thread."""

    def __init__(self, message: str = "the search has ended") -> None:
        super().__init__(message)


def report_phase(phase: str) -> None:
    """Tell the parent that a new phase, such as "compile" or "run", has begun. That restarts the call's deadline."""
    if _parent is not None:
        _parent.send(("phase", phase))


class ChildProcess(Generic[W]):
    """A child process that holds the result of `factory()`. It dies with its parent, as do its own children."""

    def __init__(self, factory: Callable[[], W], origin: Origin = MappingProxyType({})) -> None:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 - lives as long as the child
        self._closing = threading.Lock()
        self._group = ProcessGroup()
        self._pipe, child_end = Pipe()
        with child_end:
            arguments = serve, child_end.fileno(), self._log, self._group
            self._child = origin.fork(*arguments) if isinstance(origin, ForkServer) else spawn(*arguments, origin)
        self._started = False
        self.closed = False
        self.build(factory)

    def build(self, factory: Callable[[], W]) -> None:
        """Send the child a factory. One that returns None, as after only importing modules, is followed by another."""
        # If the child has died, the first call says why.
        with contextlib.suppress(OSError):
            self._pipe.send(factory)

    def proxy(self, timeout_s: float, phase: str = "") -> W:
        """Return a stand-in for the child's object, whose methods run there.

        A call raises TunerError if the method raised, and WorkerLost if the child died or took over `timeout_s`.
        Start-up does not count against that. `phase` names the work in messages, and defaults to the method's name.
        """
        return cast(
            W, _Proxy(lambda method, args, kwargs: self._call(method, args, kwargs, timeout_s, phase or method))
        )

    def close(self) -> None:
        """Kill the child. This is safe from any thread, and a call in progress ends with WorkerLost."""
        with self._closing:
            if not self.closed:
                self.closed = True
                self._group.kill()
                # A process held by a hung driver outlives SIGKILL for a while.
                with contextlib.suppress(subprocess.TimeoutExpired):
                    self._child.wait(30)

    def _call(self, method: str, args: tuple[Any, ...], kwargs: dict[str, Any], timeout_s: float, phase: str) -> Any:
        if not self._started:
            try:
                self._receive(START_TIMEOUT_S, "start-up")
            except WorkerLost as error:
                raise TunerError(f"a worker could not start: {error}") from error
            self._started = True
        with contextlib.suppress(OSError):
            self._log.truncate(0)
            self._log.seek(0)
            self._pipe.send((method, args, kwargs))
        return self._receive(timeout_s, phase)

    def _receive(self, timeout_s: float, phase: str) -> Any:
        while True:
            try:
                if not self._pipe.poll(timeout_s):
                    self.close()
                    raise WorkerLost(f"its {phase} took more than {timeout_s:g} s", phase=phase, timed_out=True)
                kind, value = self._pipe.recv()
            except (EOFError, OSError) as error:
                raise self._describe_death(phase) from error
            if kind == "result":
                return value
            if kind == "error":
                raise value
            phase = value

    def _describe_death(self, phase: str) -> WorkerLost:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._child.wait(5)
        self.close()
        code = self._child.returncode or 0
        how = f"was killed by signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"exited with status {code}"
        self._log.seek(0)
        output = self._log.read()[-_LOG_TAIL_BYTES:].decode(errors="replace")
        return WorkerLost(f"the worker {how}\n{output}".strip(), phase=phase, signal=max(-code, 0))

    def __del__(self) -> None:
        self._log.close()


class RestartingWorker(Generic[W]):
    """A child process that is replaced when it dies. It serves one thread at a time, but any thread may close it."""

    def __init__(
        self, factory: Callable[[], W], origin: Origin = MappingProxyType({}), spare: ChildProcess[W] | None = None
    ) -> None:
        """`spare` is a process that holds no object yet. It serves first."""
        self._start = functools.partial(ChildProcess, factory, origin)
        self._lock = threading.Lock()
        self._closed = False
        self._process: ChildProcess[W] = spare or self._start()
        if spare:
            spare.build(factory)
        self._trials = 0

    @property
    def running(self) -> bool:
        """Whether the next call needs no new process."""
        return not self._process.closed

    def call(self, work: Callable[[W], T], timeout_s: float = START_TIMEOUT_S) -> T:
        """Run `work` on the worker's proxy. It involves no config, so losing the worker fails the whole job."""
        try:
            return work(self._live_process().proxy(timeout_s))
        except WorkerLost as error:
            raise TunerError(f"could not {error.phase.replace('_', ' ')}: {error}") from error

    def try_config(
        self, work: Callable[[W], T], *, timeout_s: float, phase: str, prepare: Callable[[W], object] = lambda _: None
    ) -> T | Outcome:
        """Run `work` on the worker's proxy, and return a crash or a timeout as the config's Outcome.

        `prepare` runs first, outside the deadline, and again if the worker has to be replaced. A failure that the host
        caused raises HostFault.
        """
        while True:
            self.call(prepare)
            process = self._live_process()
            reused, self._trials = self._trials > 0, self._trials + 1
            result: T | Outcome
            try:
                result, out_of_memory = work(process.proxy(timeout_s, phase)), False
            except WorkerLost as lost:
                if self._closed:
                    raise SearchEnded from lost
                result = Outcome("timeout" if lost.timed_out else "crash", lost.phase, str(lost))
                # That is the signal which Linux sends when memory runs out.
                out_of_memory = lost.signal == signal.SIGKILL
            crashed = False
            if isinstance(result, Outcome):
                result, crashed = dataclasses.replace(result, timeout_s=timeout_s), result.status == "crash"
                out_of_memory |= result.status != "ok" and bool(host_faults.OUT_OF_MEMORY.search(result.message))
            # Earlier configs may have leaked the memory. Only a fresh process can tell.
            retry = out_of_memory and reused
            # The benchmark worker judges the device's memory itself.
            on_host = out_of_memory and not host_faults.DEVICE_MEMORY.search(getattr(result, "message", ""))
            if crashed or retry or on_host or self._trials >= _MAX_TRIALS_PER_PROCESS:
                process.close()
            if isinstance(result, Outcome):
                host_faults.check_files(result)
            if not retry:
                if on_host:
                    host_faults.check_host_memory()
                return result

    def interrupt(self) -> None:
        """End the call in progress, from any thread. The next call gets a new process."""
        self._process.close()

    def close(self) -> None:
        """Kill the process for good."""
        with self._lock:
            self._closed = True
        self._process.close()

    def _live_process(self) -> ChildProcess[W]:
        with self._lock:
            if self._closed:
                raise SearchEnded
            if self._process.closed:
                self._process, self._trials = self._start(), 0
            return self._process


class _Proxy:
    """Turns `proxy.method(*args, **kwargs)` into `send("method", args, kwargs)`."""

    def __init__(self, send: Callable[[str, tuple[Any, ...], dict[str, Any]], Any]) -> None:
        self._send = send

    def __getattr__(self, method: str) -> Callable[..., Any]:
        return lambda *args, **kwargs: self._send(method, args, kwargs)


def serve(descriptor: int) -> None:
    """Run a child's main loop: build the object, then answer calls of its methods."""
    global _parent
    # Crashes are routine here, and a core dump of a GPU process is slow and huge.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    # If a compiler inherited the pipe, the parent would not see this process die.
    os.set_inheritable(descriptor, False)
    _parent = pipe = Connection(descriptor)
    try:
        while (worker := pipe.recv()()) is None:
            pass
    except Exception as error:
        pipe.send(("error", _picklable(error)))
        return
    pipe.send(("result", None))
    while True:
        method, args, kwargs = pipe.recv()
        try:
            pipe.send(("result", getattr(worker, method)(*args, **kwargs)))
        except Exception as error:
            pipe.send(("error", _picklable(error)))


def _picklable(error: Exception) -> TunerError:
    """Convert an error to one that the parent can unpickle, with the child's traceback for --debug."""
    converted = type(error)(str(error)) if isinstance(error, TunerError) else TunerError(describe_error(error))
    converted.add_note(traceback.format_exc())
    return converted
