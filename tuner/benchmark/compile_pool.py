"""Compiles configs in parallel worker processes, and remembers which binaries are in Triton's cache."""

import contextlib
import dataclasses
import logging
import queue
import threading
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from concurrent.futures import CancelledError, ThreadPoolExecutor
from typing import Concatenate, Generic, ParamSpec, Self, TypeVar

from tuner.backends.base import DeviceInfo
from tuner.benchmark import host_limits
from tuner.benchmark.compile_worker import CompileWorker, NotCompiled
from tuner.benchmark.process import RestartingWorker
from tuner.benchmark.spawning import ForkServer
from tuner.errors import TunerError
from tuner.templates import TemplateSpec
from tuner_db import Outcome, canonical
from tuner_kernels.template import Config, Shape, Template

log = logging.getLogger(__name__)

W = TypeVar("W")
T = TypeVar("T")
P = ParamSpec("P")

_MAX_WORKERS = 32
_BYTES_PER_WORKER = 2**30
# A compile that is no longer needed gets this long to end by itself, since its binary may serve a later shape.
_GRACE_S = 4


def max_workers(reserved_cores: int) -> int:
    """Return how many compile workers this host has the cores and the memory for."""
    memory = min(limit.total for limit in host_limits.memory())
    return max(min(host_limits.cores() - reserved_cores, memory // _BYTES_PER_WORKER, _MAX_WORKERS), 1)


class Demand:
    """Counts the compiles that are running or waiting, so that precompiles can yield to those that are needed now."""

    def __init__(self) -> None:
        self._count, self._changed = 0, threading.Condition()

    def add(self, change: int) -> None:
        """Change the count."""
        with self._changed:
            self._count += change
            self._changed.notify_all()

    def add_one_below(self, limit: int) -> None:
        """Wait until the count is below the limit, and then add one."""
        with self._changed:
            self._changed.wait_for(lambda: self._count < limit)
            self._count += 1


class CompilePool(Generic[W]):
    """Worker processes that need no device. A call blocks until one is free, so make several from `threads`."""

    def __init__(
        self,
        factory: Callable[[], W],
        environment: Mapping[str, str],
        size: int,
        fork_server: ForkServer | None = None,
    ) -> None:
        """With a `fork_server`, the workers are its forks and have its environment. Closing the pool closes it."""
        self.size = size
        self.threads = ThreadPoolExecutor(2 * size + 2)
        environment = {**environment, "OMP_NUM_THREADS": "1"}
        self._fork_server = fork_server
        self._workers = [RestartingWorker(factory, self._fork_server or environment) for _ in range(size)]
        self._idle: queue.LifoQueue[RestartingWorker[W]] = queue.LifoQueue()
        for worker in self._workers:
            self._idle.put(worker)
        self.demand = Demand()
        self._busy: dict[RestartingWorker[W], Callable[[], bool]] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Stop the workers. A call in progress raises SearchEnded."""
        if self._fork_server:
            self._fork_server.close()
        with ThreadPoolExecutor(_MAX_WORKERS) as closers:
            closers.map(RestartingWorker.close, self._workers)
        self.threads.shutdown(cancel_futures=True)

    def call(self, work: Callable[[W], T]) -> T:
        """Run work that involves no config on a free worker."""
        with self._free_worker(lambda: True) as worker:
            return worker.call(work)

    def try_config(
        self,
        work: Callable[[W], T],
        *,
        timeout_s: float,
        prepare: Callable[[W], object] = lambda _: None,
        needed: Callable[[], bool] = lambda: True,
    ) -> T | Outcome:
        """Run a config's compile on a free worker, as `RestartingWorker.try_config` does.

        Once `needed()` is false the compile may be dropped, and then this raises CancelledError.
        """

        def prepare_if_needed(proxy: W) -> None:
            if not needed():
                raise CancelledError
            prepare(proxy)

        with self._free_worker(needed) as worker:
            result = worker.try_config(work, timeout_s=timeout_s, phase="compile", prepare=prepare_if_needed)
        if isinstance(result, Outcome) and result.status == "crash" and not needed():
            raise CancelledError
        return result

    @contextlib.contextmanager
    def _free_worker(self, needed: Callable[[], bool]) -> Iterator[RestartingWorker[W]]:
        worker = self._wait_for_worker(needed)
        self._busy[worker] = needed
        try:
            yield worker
        finally:
            del self._busy[worker]
            self._idle.put(worker)

    def _wait_for_worker(self, needed: Callable[[], bool]) -> RestartingWorker[W]:
        while needed():
            with contextlib.suppress(queue.Empty):
                return self._idle.get(timeout=_GRACE_S)
            for worker, still_needed in list(self._busy.items()):
                if needed() and not still_needed():
                    worker.interrupt()
        raise CancelledError


@dataclasses.dataclass
class _Binary:
    """The state of one config's compile, for all shapes that Triton specialises alike."""

    config: Config
    lock: threading.Lock = dataclasses.field(default_factory=threading.Lock)
    outcome: Outcome | None = None
    shape: Shape | None = None  # that it was compiled for
    tried_on: set[str] = dataclasses.field(default_factory=set)

    @property
    def exists(self) -> bool:
        return self.outcome is not None and self.outcome.status == "ok"


class CompileCache:
    """Compiles each config of a template once for one device model.

    A binary serves every shape that Triton specialises alike.
    """

    def __init__(
        self, pool: CompilePool[CompileWorker], kernel: TemplateSpec, info: DeviceInfo, timeout_s: float
    ) -> None:
        self._pool, self._kernel, self._info, self._timeout_s = pool, kernel, info, timeout_s
        # By specialisation, and then by config.
        self._binaries: dict[Hashable, dict[str, _Binary]] = defaultdict(dict)
        self._specialisations: dict[str, Hashable] = {}  # by shape
        self._probe_config: Config | None = None
        self._probe_lock = threading.Lock()
        self._started_shapes: set[str] = set()
        self._finished_shapes: set[str] = set()
        self._warned = False

    def start_shape(self, shape: Shape) -> None:
        """Note that a shape's search has begun, which ends the precompiling for it."""
        self._started_shapes.add(key := canonical(shape))
        self._finished_shapes.discard(key)

    def finish_shape(self, shape: Shape) -> None:
        """Note that a shape's search has ended. Its compiles go on filling the cache until their workers are needed."""
        self._finished_shapes.add(canonical(shape))

    def compile(self, shape: Shape, config: Config) -> Outcome | None:
        """Compile a config unless its binary exists. None means that it is left to the benchmark worker."""
        if not self._pool.size:
            return None
        self._pool.demand.add(1)
        try:
            binary = self._binary(shape, config)
            binary.tried_on.add(canonical(shape))
            outcome = self._compile(binary, shape)
        finally:
            self._pool.demand.add(-1)
        # Only the first trial to use a binary is charged its compile time.
        binary.outcome = outcome and dataclasses.replace(outcome, compile_s=0.0)
        return outcome

    def precompiled(self, shape: Shape) -> list[Config]:
        """Return the configs whose binary was compiled for another shape, or in advance for this one."""
        if self._probe_config is None:
            return []
        key, binaries = canonical(shape), list(self._binaries_for(shape, self._probe_config).values())
        return [each.config for each in binaries if each.exists and (each.shape != shape or key not in each.tried_on)]

    def precompile(self, shape: Shape, configs: Iterable[Config], due: bool = False) -> None:
        """Compile configs in the background, as `Precompiler.precompile` describes."""

        def compile_one(config: Config) -> None:
            try:
                with contextlib.suppress(CancelledError, TunerError):
                    binary = self._binary(shape, config)
                    if due:
                        binary.tried_on.add(canonical(shape))
                    self._compile(binary, shape)
            finally:
                self._pool.demand.add(-1)

        for config in configs:
            # One worker is left for whatever the current search submits next.
            self._pool.demand.add_one_below(max(self._pool.size - 1, 1))
            if canonical(shape) in self._started_shapes:
                self._pool.demand.add(-1)
                return
            threading.Thread(target=compile_one, args=(config,), daemon=True).start()

    def apply(self, function: Callable[Concatenate[Template, P], T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Call a function of the template in a worker."""

        def work(worker: CompileWorker) -> T:
            worker.load(self._kernel)
            return worker.apply(function, *args, **kwargs)

        return self._pool.call(work)

    def _compile(self, binary: _Binary, shape: Shape) -> Outcome | None:
        with binary.lock:
            # Shapes are grouped by one probe config, so a failure on one is no proof of a failure on another.
            if not (binary.exists or binary.shape == shape):
                limit = self._info.hardware.shared_bytes
                result = self._on_worker(shape, lambda worker: worker.compile(binary.config, limit))
                binary.outcome, binary.shape = None if isinstance(result, NotCompiled) else result, shape
                if isinstance(result, NotCompiled) and not (result.reached_compiler or self._warned):
                    self._warned = True
                    log.warning(
                        "Compiling one config at a time, since the template fails on meta tensors: %s", result.reason
                    )
            return binary.outcome

    def _binary(self, shape: Shape, config: Config) -> _Binary:
        return self._binaries_for(shape, config).setdefault(canonical(config), _Binary(config))

    def _binaries_for(self, shape: Shape, config: Config) -> dict[str, _Binary]:
        """Return the binaries of a shape's group. Shapes are grouped by Triton's cache keys for the first config."""
        if (key := canonical(shape)) not in self._specialisations:
            with self._probe_lock:
                self._probe_config = probe = config if self._probe_config is None else self._probe_config
                if key not in self._specialisations:
                    keys = self._on_worker(shape, lambda worker: worker.cache_keys(probe))
                    self._specialisations[key] = keys if keys and isinstance(keys, tuple) else key
        return self._binaries[self._specialisations[key]]

    def _on_worker(self, shape: Shape, work: Callable[[CompileWorker], T]) -> T | Outcome:
        key, info = canonical(shape), self._info

        def prepare(worker: CompileWorker) -> None:
            worker.load(self._kernel)
            worker.prepare(info.target, shape, info.compile_environment)

        return self._pool.try_config(
            work, timeout_s=self._timeout_s, prepare=prepare, needed=lambda: key not in self._finished_shapes
        )
