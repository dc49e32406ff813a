"""Measures on this host's devices: one pool of compile workers feeds one benchmark worker for each device."""

import contextlib
import dataclasses
import functools
import logging
import math
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from typing import Self, TypeVar

from tuner.backends.base import TIMERS, Device, DeviceInfo
from tuner.benchmark.benchmark_worker import DEFAULT_PHASE, BenchmarkWorker
from tuner.benchmark.compile_pool import CompileCache, CompilePool, max_workers
from tuner.benchmark.compile_worker import CompileWorker
from tuner.benchmark.device_lock import DeviceLock
from tuner.benchmark.interface import PeakRates, PeerRounds, RoundTimes
from tuner.benchmark.launch_check import ENOUGH_LAUNCHES
from tuner.benchmark.process import START_TIMEOUT_S, RestartingWorker, SearchEnded
from tuner.errors import TunerError
from tuner.templates import TemplateSpec
from tuner_db import Outcome, Setup, canonical
from tuner_kernels.template import Config, Shape

log = logging.getLogger(__name__)

T = TypeVar("T")

# A stress test's launches on each set of inputs. The interpreter is slow, so it makes no more than a re-benchmark does.
_STRESS_LAUNCHES = {"device": (ENOUGH_LAUNCHES // 2,) * 2, "interpreter": (8,)}


@dataclasses.dataclass(frozen=True)
class LocalExecutor:
    """The `Executor` for devices of this host."""

    devices: Sequence[Device]
    environment: Mapping[str, str] = dataclasses.field(default_factory=dict)  # more variables for the workers
    cpu_share: float = 1.0  # the part of the host's cores that compile workers may take

    @property
    def timing(self) -> str:
        return self.devices[0].timing

    @contextlib.contextmanager
    def sessions(
        self, kernel: TemplateSpec, timeout_s: float, max_shapes: int, max_trials: float = math.inf
    ) -> Iterator[list[list["LocalSession"]]]:
        """Start the compile pool, and yield one session for each device.

        Each session is in a group of its own, because a GPU's model is not known until its worker has started.
        """
        # Each benchmark worker keeps a core to itself. The interpreter compiles nothing.
        room = math.ceil(self.cpu_share * max_workers(reserved_cores=len(self.devices)))
        size = int(min(room, max_shapes * max_trials)) if self.timing == "device" else 0
        pool_environment = {**self.devices[0].environment(), **self.environment}
        with contextlib.ExitStack() as stack:
            pool = stack.enter_context(CompilePool(functools.partial(CompileWorker, kernel), pool_environment, size))
            shared = _SharedByDevices(pool, timeout_s)
            yield [[stack.push(LocalSession(kernel, device, shared, self.environment))] for device in self.devices]


@contextlib.contextmanager
def open_session(
    kernel: TemplateSpec,
    device: Device,
    timeout_s: float,
    max_trials: float = math.inf,
    environment: Mapping[str, str] = {},
) -> Iterator["LocalSession"]:
    """Open a session on one device, for work that needs no scheduler."""
    executor = LocalExecutor([device], environment)
    with executor.sessions(kernel, timeout_s, 1, max_trials) as [[session]], session:
        yield session


@dataclasses.dataclass
class _SharedByDevices:
    """The state that a host's sessions have in common."""

    pool: CompilePool[CompileWorker]
    timeout_s: float
    caches: dict[tuple[object, ...], CompileCache] = dataclasses.field(default_factory=dict)  # by device model
    searching: set["LocalSession"] = dataclasses.field(default_factory=set)


class LocalSession:
    """The `DeviceSession` for a device of this host. It owns the device's benchmark worker."""

    setup: Setup
    info: DeviceInfo
    check_version: str
    compile_cache: CompileCache

    def __init__(
        self, kernel: TemplateSpec, device: Device, shared: _SharedByDevices, environment: Mapping[str, str]
    ) -> None:
        self.label = device.label
        self.threads = ThreadPoolExecutor(2 * shared.pool.size + 2)
        # The worker serves one thread at a time.
        self.worker_lock = threading.Lock()
        self._device, self._shared = device, shared
        self._device_lock, self._closed = DeviceLock("", self.label), False
        self._default_crashes_on: set[str] = set()  # shapes
        factory = functools.partial(BenchmarkWorker, kernel, device)
        self._worker = RestartingWorker(factory, {**device.environment(), **environment})

    def __enter__(self) -> Self:
        try:
            self.setup, self.info, self.check_version = self._worker.call(lambda worker: worker.describe())
            self._device_lock = DeviceLock(self.info.uid, self.label)
            if self._closed:
                raise SearchEnded
        except BaseException:
            self.__exit__()
            raise
        for warning in self.info.warnings:
            log.warning("%s", warning)
        if self.info.timer in TIMERS:
            # A worker that replaces a crashed one must not choose another timer.
            self._device.timer = self.info.timer
        # Devices of one model run each other's binaries.
        cache = CompileCache(self._shared.pool, self.info, self._shared.timeout_s)
        self.compile_cache = self._shared.caches.setdefault((self.info.hardware, self.info.variant), cache)
        return self

    def __exit__(self, *_: object) -> None:
        self._closed = True
        self._worker.close()
        self._device_lock.release()
        self._shared.searching.discard(self)
        self.threads.shutdown(wait=False)

    @property
    def precompiler(self) -> CompileCache | None:
        return self.compile_cache if self._shared.pool.size > 1 else None

    @property
    def max_in_flight(self) -> int:
        """How many trials may run at once: one for each compile worker in this device's share, and one being timed."""
        return math.ceil(self._shared.pool.size / max(len(self._shared.searching), 1)) + 1

    def lock_device(self) -> float:
        """Wait until no other search uses the device, and return the seconds waited."""
        return self._device_lock.acquire()

    def benchmarker(self, shape: Shape, seed: int) -> "LocalBenchmarker":
        """Return a benchmarker for a shape."""
        self.compile_cache.start_shape(shape)
        self._shared.searching.add(self)
        return LocalBenchmarker(self, shape, seed)

    def measure_peak_rates(self) -> PeakRates:
        """Time a large matmul and a large copy on the device."""
        self.lock_device()
        with self.worker_lock:
            return self._worker.call(lambda worker: worker.measure_peak_rates())

    def run(
        self, shape: Shape, seed: int, work: Callable[[BenchmarkWorker], T], timeout_s: float | None = None
    ) -> T | Outcome:
        """Run `work` in the benchmark worker, on that shape's inputs. The caller holds `worker_lock`."""

        def prepare(worker: BenchmarkWorker) -> None:
            if worker.prepare(shape, seed, canonical(shape) in self._default_crashes_on) != self.setup.template:
                raise TunerError("the template's source changed during the search: run it again")

        self.lock_device()
        timeout_s = timeout_s or self._shared.timeout_s
        result = self._worker.try_config(work, timeout_s=timeout_s, phase="run", prepare=prepare)
        if isinstance(result, Outcome) and result.phase == DEFAULT_PHASE:
            # That failure was not this config's, so it is checked again without the default.
            self._default_crashes_on.add(canonical(shape))
            return self.run(shape, seed, work, timeout_s)
        return result


class LocalBenchmarker:
    """The `Benchmarker` for a local session. A trial compiles in the pool, and then waits for the benchmark worker."""

    def __init__(self, session: LocalSession, shape: Shape, seed: int) -> None:
        self._session, self._shape, self._seed = session, shape, seed
        self._cancelled = False
        self._fastest_us = math.inf

    @property
    def max_in_flight(self) -> int:
        return self._session.max_in_flight

    def precompiled(self) -> list[Config]:
        """Return the configs that need no compile."""
        return self._session.compile_cache.precompiled(self._shape)

    def submit(self, config: Config, best_us: float = math.inf) -> Future[Outcome]:
        """Start a trial in a thread."""
        return self._session.threads.submit(self._run_trial, config, best_us)

    def cancel_pending(self) -> None:
        """Keep submitted trials from reaching the device."""
        self._session.compile_cache.finish_shape(self._shape)
        self._cancelled = True

    def recheck(self, config: Config, best_us: float = 0.0) -> Outcome:
        """Run a config's trial again, on different random inputs."""
        with self._session.worker_lock:
            return self._session.run(self._shape, self._seed + 1, lambda worker: worker.run_trial(config, best_us))

    def stress_test(self, config: Config) -> Outcome:
        """Check many launches of a config: on the inputs of `recheck`, and on a GPU on a third set too."""
        with self._session.worker_lock:
            for seed, launches in enumerate(_STRESS_LAUNCHES[self._session.setup.timing], self._seed + 1):
                work = functools.partial(_stress_test, config, launches)
                if (outcome := self._session.run(self._shape, seed, work)).status != "ok":
                    break
        return outcome

    def time_interleaved(self, configs: Sequence[Config]) -> RoundTimes | Outcome:
        """Time several configs in alternating rounds, on the inputs of `recheck`."""
        with self._session.worker_lock:
            return self._session.run(self._shape, self._seed + 1, lambda worker: worker.time_interleaved(configs))

    def time_with_peers(self, config: Config) -> PeerRounds:
        """Time a config and the template's peers in alternating rounds."""
        with self._session.worker_lock:
            # A peer may take minutes to compile.
            result = self._session.run(
                self._shape, self._seed, lambda worker: worker.time_with_peers(config), START_TIMEOUT_S
            )
        if isinstance(result, Outcome):
            raise TunerError(f"timing against the peers failed: {result.message}")
        return result

    def _run_trial(self, config: Config, best_us: float) -> Outcome:
        compiled = self._session.compile_cache.compile(self._shape, config)
        if compiled and compiled.status != "ok":
            return compiled
        with self._session.worker_lock:
            if self._cancelled:
                raise CancelledError
            # Trials that ended while this one compiled may have been faster.
            best_us = min(best_us, self._fastest_us)
            outcome = self._session.run(self._shape, self._seed, lambda worker: worker.run_trial(config, best_us))
            self._fastest_us = min(self._fastest_us, outcome.us or math.inf)
        return dataclasses.replace(outcome, compile_s=outcome.compile_s + (compiled.compile_s if compiled else 0))


def _stress_test(config: Config, launches: int, worker: BenchmarkWorker) -> Outcome:
    return worker.stress_test(config, launches)
