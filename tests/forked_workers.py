"""Forks the tests' workers from a process that has imported torch and Triton, which is most of a small search's time.

A fork gets the working folder, import path and environment that a new interpreter would. Only /proc still shows the
server's environment, so a test that looks for its workers there needs the `spawned_workers` fixture.
"""

import functools
import os
import sys
import threading

from tuner.benchmark import early_start
from tuner.benchmark.spawning import ForkServer, spawn


class ForkedWorkers:
    def __init__(self):
        self._environment, self._lock = dict(os.environ), threading.Lock()
        self._servers = {}  # by Triton's mode, which it fixes on import

    def spawn(self, main, descriptor, log, group, environment):
        """Replaces `spawn`. A worker whose environment could change what its imports do is still spawned."""
        if environment.keys() - {"OMP_NUM_THREADS", "PTI_COLLECTION_MODE", "TRITON_INTERPRET"}:
            return spawn(main, descriptor, log, group, environment)
        path = list(map(os.path.abspath, sys.path))
        variables = {**os.environ, "PYTHONPATH": os.pathsep.join(path), **environment}
        start = functools.partial(_start, main, os.getcwd(), path, variables)
        return self._server(variables.get("TRITON_INTERPRET", "0")).fork(start, descriptor, log, group)

    def close(self):
        for server in self._servers.values():
            server.close()

    def _server(self, mode):
        with self._lock:
            if mode not in self._servers:
                # The server outlives the current test, so it must not keep that test's variables.
                environment = dict.fromkeys(os.environ, "") | self._environment | {"TRITON_INTERPRET": mode}
                load = functools.partial(early_start._load_benchmark_worker, on_gpu=False)
                self._servers[mode] = ForkServer(load, environment)
            return self._servers[mode]


def _start(main, folder, path, environment, descriptor):
    os.chdir(folder)
    sys.path[:] = path
    os.environ.clear()
    os.environ.update(environment)
    main(descriptor)
