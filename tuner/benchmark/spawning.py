"""Starts worker processes: each in a new interpreter, or forked from one that has already imported their modules."""

import contextlib
import os
import pickle
import select
import signal
import socket
import struct
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping
from typing import IO, Protocol

_INTEGER = struct.Struct("i")
_MAX_MESSAGE_BYTES = 2**16


class Process(Protocol):
    """The part of `subprocess.Popen` that a worker's owner uses."""

    returncode: int | None

    def wait(self, timeout: float) -> int:
        """Return the exit status, or raise `subprocess.TimeoutExpired`."""


class ProcessGroup:
    """A process group that is killed when this process ends, even by kill -9."""

    def __init__(self) -> None:
        # The leader's input ends when this process does. A worker that is stuck in native code could not notice that.
        self._leader = subprocess.Popen(["/bin/sh", "-c", "read _; kill -9 0"], stdin=subprocess.PIPE, process_group=0)
        self.id = self._leader.pid

    def kill(self) -> None:
        """Kill every process in the group. Call it only once."""
        os.killpg(self.id, signal.SIGKILL)
        self._leader.communicate()


def spawn(
    main: Callable[[int], None],
    descriptor: int,
    log: IO[bytes] | int,
    group: ProcessGroup,
    environment: Mapping[str, str],
) -> subprocess.Popen[bytes]:
    """Run `main(descriptor)` in a new interpreter, with its output in `log`."""
    code = f"from {main.__module__} import {main.__name__}; {main.__name__}({descriptor})"
    return subprocess.Popen(
        [sys.executable, "-P", "-u", "-c", code],
        env={**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)), **environment},
        stdin=subprocess.DEVNULL,
        stdout=log,
        stderr=log,
        pass_fds=[descriptor],
        process_group=group.id,
    )


class ForkServer:
    """A process that calls `preload` once, and then forks workers, which so need not import torch and Triton each.

    `preload` must not open a device or start threads, since neither survives a fork.
    """

    def __init__(self, preload: Callable[[], object], environment: Mapping[str, str]) -> None:
        self._preload, self._environment = preload, environment
        self._lock, self._closed = threading.Lock(), False
        self._start()

    def fork(self, main: Callable[[int], None], descriptor: int, log: IO[bytes], group: ProcessGroup) -> Process:
        """Run `main(descriptor)` in a fork, as `spawn` does. It returns at once, even while the server is loading."""
        status, status_writer = socket.socketpair()
        request, descriptors = pickle.dumps((main, group.id)), [descriptor, log.fileno(), status_writer.fileno()]
        with self._lock, status_writer:
            if not self._closed and self._process.poll() is not None:
                self._stop()
                self._start()
            # If the server has gone, the worker's pipe ends, as it does when a worker dies.
            with contextlib.suppress(OSError):
                socket.send_fds(self._socket, [request], descriptors)
        return _Fork(status)

    def close(self) -> None:
        """Kill the server. Workers that it has forked go on."""
        with self._lock:
            if not self._closed:
                self._closed = True
                self._stop()

    def _start(self) -> None:
        self._group = ProcessGroup()
        self._socket, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            self._process = spawn(serve_forks, theirs.fileno(), subprocess.DEVNULL, self._group, self._environment)
        self._socket.send(pickle.dumps(self._preload))

    def _stop(self) -> None:
        self._group.kill()
        self._process.wait()
        self._socket.close()


class _Fork:
    """A forked worker. Only its parent can wait for it, so that sends its exit status through a socket."""

    def __init__(self, status: socket.socket) -> None:
        self._status, self._lock = status, threading.Lock()
        self.returncode: int | None = None

    def wait(self, timeout: float) -> int:
        if self.returncode is None:
            waiting = select.poll()
            with contextlib.suppress(ValueError):
                waiting.register(self._status, select.POLLIN)
                if not waiting.poll(1000 * timeout):
                    raise subprocess.TimeoutExpired("worker", timeout)
        with self._lock, self._status:
            if self.returncode is None:
                # Nothing is sent if the whole group was killed.
                sent = self._status.recv(_INTEGER.size)
                self.returncode = _INTEGER.unpack(sent)[0] if sent else -signal.SIGKILL
            return self.returncode


def serve_forks(descriptor: int) -> None:
    """Run a fork server's main loop."""
    requests = socket.socket(fileno=descriptor)
    # A worker meets the same error, and can report it.
    with contextlib.suppress(Exception):
        pickle.loads(requests.recv(_MAX_MESSAGE_BYTES))()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while True:
        request, descriptors, _, _ = socket.recv_fds(requests, _MAX_MESSAGE_BYTES, 3)
        if not request:
            return
        if not os.fork():
            try:
                requests.close()
                _supervise(*pickle.loads(request), *descriptors)
            finally:
                os._exit(1)
        for each in descriptors:
            os.close(each)


def _supervise(main: Callable[[int], None], group: int, descriptor: int, log: int, status: int) -> None:
    """Fork the worker, wait for it, and send its exit status."""
    # This fails if the group has been killed meanwhile.
    os.setpgid(0, group)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    if pid := os.fork():
        os.close(descriptor)
        os.write(status, _INTEGER.pack(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])))
        return
    os.close(status)
    for stream in (sys.stdout, sys.stderr):
        os.dup2(log, stream.fileno())
    try:
        main(descriptor)
    except SystemExit as error:
        os._exit(error.code if isinstance(error.code, int) else int(error.code is not None))
