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
from tuner.benchmark.early_start import SpareWorkers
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
# How long a session that ends waits for a trial that is still running, before it kills the worker.
_ABANDONED_TRIAL_S = 1


@dataclasses.dataclass(frozen=True)
class LocalExecutor:
    """The `Executor` for devices of this host."""

    devices: Sequence[Device]
    environment: Mapping[str, str] = dataclasses.field(default_factory=dict)  # more variables for the workers
    cpu_share: float = 1.0  # the part of the host's cores that compile workers may take
    spare: SpareWorkers = dataclasses.field(default_factory=SpareWorkers)

    @property
    def timing(self) -> str:
        return self.devices[0].timing

    @property
    def backend(self) -> str:
        return self.devices[0].label.partition(":")[0]

    @contextlib.contextmanager
    def keeping_workers(
        self, first: TemplateSpec | None, timeout_s: float, max_trials: float
    ) -> Iterator["HostWorkers"]:
        """Start the compile pool and a benchmark worker for each device, and stop them at the end."""
        # Each benchmark worker keeps a core to itself. The interpreter compiles nothing.
        room = math.ceil(self.cpu_share * max_workers(reserved_cores=len(self.devices)))
        size = int(min(room, max_trials)) if self.timing == "device" else 0
        pool_environment = {**self.devices[0].environment(), **self.environment}
        with contextlib.ExitStack() as stack:
            server = self.spare.fork_server(pool_environment) if size else None
            pool = stack.enter_context(CompilePool(functools.partial(CompileWorker, first), {}, size, server))
            host = HostWorkers(self, pool, timeout_s)
            stack.callback(host.close)
            for device in self.devices:
                factory = functools.partial(BenchmarkWorker, first, device)
                environment = {**device.environment(), **self.environment}
                process = RestartingWorker(factory, environment, self.spare.benchmark_process(environment))
                host.device_workers.append(_DeviceWorker(device, process))
            self.spare.close()
            yield host

    @contextlib.contextmanager
    def sessions(
        self, kernel: TemplateSpec, timeout_s: float, max_shapes: int, max_trials: float = math.inf
    ) -> Iterator[list[list["LocalSession"]]]:
        """Start workers for this kernel alone, and yield one session for each device."""
        with (
            self.keeping_workers(kernel, timeout_s, max_shapes * max_trials) as host,
            host.sessions(kernel, timeout_s, max_shapes) as groups,
        ):
            yield groups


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


class SharedWorkers(contextlib.ExitStack):
    """Opens sessions for one kernel after another on the same workers, and stops those at the end of a `with` block.

    The workers start with the first session. They start anew for another device or timer, and after an error.
    """

    def __init__(self, timeout_s: float, spare: SpareWorkers | None = None) -> None:
        super().__init__()
        self._timeout_s, self._spare = timeout_s, spare or SpareWorkers()
        self._host: HostWorkers | None = None

    @contextlib.contextmanager
    def session(self, kernel: TemplateSpec, device: Device) -> Iterator["LocalSession"]:
        """Open a session, as `open_session` does."""
        if not (self._host and self._host.serves(device)):
            self.close()
            executor = LocalExecutor([device], spare=self._spare)
            self._host = self.enter_context(executor.keeping_workers(kernel, self._timeout_s, math.inf))
        with self._host.sessions(kernel, self._timeout_s, 1) as [[session]], session:
            yield session


@dataclasses.dataclass
class _DeviceWorker:
    """A device's benchmark worker, with the lock that makes it serve one thread at a time."""

    device: Device
    process: RestartingWorker[BenchmarkWorker]
    lock: threading.Lock = dataclasses.field(default_factory=threading.Lock)


class HostWorkers:
    """The running workers of this host. It is the `Executor` that opens sessions on them, one kernel at a time."""

    def __init__(self, executor: LocalExecutor, pool: CompilePool[CompileWorker], timeout_s: float) -> None:
        self.timing, self.backend = executor.timing, executor.backend
        self.pool, self.timeout_s = pool, timeout_s
        self.device_workers: list[_DeviceWorker] = []
        self.searching: set[LocalSession] = set()
        self.warned: set[str] = set()  # the devices' warnings, which each kernel's session would repeat
        self._caches: dict[tuple[object, ...], CompileCache] = {}
        self._closed = False

    def serves(self, device: Device) -> bool:
        """Return whether the workers are running, for that device alone and with its timer."""
        own = [(worker.device.label, worker.device.timer) for worker in self.device_workers]
        return not self._closed and own == [(device.label, device.timer)]

    def keeping_workers(
        self, first: TemplateSpec | None, timeout_s: float, max_trials: float
    ) -> contextlib.nullcontext[Self]:
        """Return this executor, which keeps its workers already."""
        return contextlib.nullcontext(self)

    @contextlib.contextmanager
    def sessions(
        self, kernel: TemplateSpec, timeout_s: float, max_shapes: int, max_trials: float = math.inf
    ) -> Iterator[list[list["LocalSession"]]]:
        """Yield one session for each device.

        Each session is in a group of its own, because a GPU's model is not known until its worker has started.
        """
        with contextlib.ExitStack() as stack:
            try:
                yield [[stack.push(LocalSession(kernel, worker, self))] for worker in self.device_workers]
            except BaseException:
                # That ends the calls which other threads are waiting for.
                self.close()
                self.pool.close()
                raise

    def compile_cache(self, kernel: TemplateSpec, info: DeviceInfo) -> CompileCache:
        """Return a kernel's cache for a model of device. Devices of one model run each other's binaries."""
        cache = CompileCache(self.pool, kernel, info, self.timeout_s)
        return self._caches.setdefault((str(kernel), info.hardware, info.variant), cache)

    def close(self) -> None:
        """Stop the benchmark workers."""
        self._closed = True
        for worker in self.device_workers:
            worker.process.close()


class LocalSession:
    """The `DeviceSession` for a device of this host."""

    setup: Setup
    info: DeviceInfo
    check_version: str
    compile_cache: CompileCache

    def __init__(self, kernel: TemplateSpec, worker: _DeviceWorker, host: HostWorkers) -> None:
        self.label, self.worker_lock = worker.device.label, worker.lock
        self.threads = ThreadPoolExecutor(2 * host.pool.size + 2)
        self._kernel, self._device, self._worker, self._host = kernel, worker.device, worker.process, host
        self._device_lock, self._closed = DeviceLock("", self.label), False
        self._default_crashes_on: set[str] = set()  # shapes
        self._used = False  # whether the worker has run anything for this session
        self.has_trials = False

    def __enter__(self) -> Self:
        def describe(worker: BenchmarkWorker) -> tuple[Setup, DeviceInfo, str]:
            worker.load(self._kernel)
            return worker.describe()

        try:
            with self.worker_lock:
                self.setup, self.info, self.check_version = self._worker.call(describe)
            self._device_lock = DeviceLock(self.info.uid, self.label)
            if self._closed:
                raise SearchEnded
        except BaseException:
            self.__exit__()
            raise
        for warning in self.info.warnings:
            if warning not in self._host.warned:
                self._host.warned.add(warning)
                log.warning("%s", warning)
        if self.info.timer in TIMERS:
            # A worker that replaces a crashed one must not choose another timer.
            self._device.timer = self.info.timer
        self.compile_cache = self._host.compile_cache(self._kernel, self.info)
        return self

    def __exit__(self, *error: object) -> None:
        self._closed = True
        used, self._used = self._used, False
        try:
            if used and not any(error):
                self._leave_device_idle()
        finally:
            self._device_lock.release()
            self._host.searching.discard(self)
            self.threads.shutdown(wait=False)

    def _leave_device_idle(self) -> None:
        """End the worker's work and free its memory. It lives on, while another search may take the device."""
        if not self.worker_lock.acquire(timeout=_ABANDONED_TRIAL_S):
            self._worker.interrupt()
            return
        try:
            if self._worker.running:
                with contextlib.suppress(TunerError):
                    self._worker.call(lambda worker: worker.free_memory(), self._host.timeout_s)
        finally:
            self.worker_lock.release()

    @property
    def precompiler(self) -> CompileCache | None:
        return self.precompiler_of(self._kernel)

    def precompiler_of(self, kernel: TemplateSpec) -> CompileCache | None:
        """Return a kernel's cache for this device, unless there is no compile worker to spare."""
        return self._host.compile_cache(kernel, self.info) if self._host.pool.size > 1 else None

    @property
    def max_in_flight(self) -> int:
        """How many trials may run at once: one for each compile worker in this device's share, and one being timed."""
        return math.ceil(self._host.pool.size / max(len(self._host.searching), 1)) + 1

    def lock_device(self) -> float:
        """Wait until no other search uses the device, and return the seconds waited."""
        return self._device_lock.acquire()

    def benchmarker(self, shape: Shape, seed: int, reference: Config | None = None) -> "LocalBenchmarker":
        """Return a benchmarker for a shape."""
        self.compile_cache.start_shape(shape)
        self._host.searching.add(self)
        return LocalBenchmarker(self, shape, seed, reference)

    def measure_peak_rates(self) -> PeakRates:
        """Time a large matmul and a large copy on the device."""
        self.lock_device()
        with self.worker_lock:
            return self._worker.call(lambda worker: worker.measure_peak_rates())

    def run(
        self,
        shape: Shape,
        seed: int,
        reference: Config | None,
        work: Callable[[BenchmarkWorker], T],
        timeout_s: float | None = None,
    ) -> T | Outcome:
        """Run `work` in the benchmark worker, on that shape's inputs. The caller holds `worker_lock`."""

        def prepare(worker: BenchmarkWorker) -> None:
            worker.load(self._kernel)
            if (
                worker.prepare(shape, seed, canonical(shape) in self._default_crashes_on, reference)
                != self.setup.template
            ):
                raise TunerError("the template's source changed during the search: run it again")

        self.lock_device()
        if self._closed:
            raise SearchEnded
        self._used, timeout_s = True, timeout_s or self._host.timeout_s
        result = self._worker.try_config(work, timeout_s=timeout_s, phase="run", prepare=prepare)
        if self._closed:
            # The worker may have been interrupted, which is not the config's fault.
            raise SearchEnded
        if isinstance(result, Outcome) and result.phase == DEFAULT_PHASE:
            # That failure was not this config's, so it is checked again without the default.
            self._default_crashes_on.add(canonical(shape))
            return self.run(shape, seed, reference, work, timeout_s)
        return result


class LocalBenchmarker:
    """The `Benchmarker` for a local session. A trial compiles in the pool, and then waits for the benchmark worker."""

    def __init__(self, session: LocalSession, shape: Shape, seed: int, reference: Config | None) -> None:
        self._session, self._shape, self._seed, self._reference = session, shape, seed, reference
        self._cancelled = False
        self._fastest_us = math.inf
        self._latest_seed = seed

    @property
    def max_in_flight(self) -> int:
        return self._session.max_in_flight

    def precompiled(self) -> list[Config]:
        """Return the configs that need no compile."""
        return self._session.compile_cache.precompiled(self._shape)

    def submit(self, config: Config, best_us: float = math.inf) -> Future[Outcome]:
        """Start a trial in a thread."""
        if not self._session.has_trials and self.max_in_flight > 1:
            self._session.has_trials = True
            self._session.threads.submit(self._prepare)
        return self._session.threads.submit(self._run_trial, config, best_us)

    def cancel_pending(self) -> None:
        """Keep submitted trials from reaching the device."""
        self._session.compile_cache.finish_shape(self._shape)
        self._cancelled = True

    def recheck(self, config: Config, best_us: float = 0.0) -> Outcome:
        """Run a config's trial again, on different random inputs."""
        with self._session.worker_lock:
            return self._run(self._seed + 1, lambda worker: worker.run_trial(config, best_us))

    def stress_test(self, config: Config) -> Outcome:
        """Check many launches of a config: on the inputs of `recheck`, and on a GPU on a third set too."""
        with self._session.worker_lock:
            for seed, launches in enumerate(_STRESS_LAUNCHES[self._session.setup.timing], self._seed + 1):
                work = functools.partial(_stress_test, config, launches)
                if (outcome := self._run(seed, work)).status != "ok":
                    break
        return outcome

    def time_interleaved(self, configs: Sequence[Config]) -> RoundTimes | Outcome:
        """Time several configs in alternating rounds, on the inputs of `recheck`."""
        with self._session.worker_lock:
            return self._run(self._seed + 1, lambda worker: worker.time_interleaved(configs))

    def time_with_peers(self, config: Config) -> PeerRounds:
        """Time a config and the template's peers in alternating rounds."""
        with self._session.worker_lock:
            # Any inputs serve, so the worker keeps those that it has. A peer may take minutes to compile.
            result = self._run(self._latest_seed, lambda worker: worker.time_with_peers(config), START_TIMEOUT_S)
        if isinstance(result, Outcome):
            raise TunerError(f"timing against the baselines failed: {result.message}")
        return result

    def _run(self, seed: int, work: Callable[[BenchmarkWorker], T], timeout_s: float | None = None) -> T | Outcome:
        self._latest_seed = seed
        return self._session.run(self._shape, seed, self._reference, work, timeout_s)

    def _prepare(self) -> None:
        """Make the inputs and the reference's output while the first configs compile. A trial reports any error.

        The first reference is slow, since it loads the vendor's libraries.
        """
        with self._session.worker_lock:
            if not self._cancelled:
                self._run(self._seed, lambda worker: None)

    def _run_trial(self, config: Config, best_us: float) -> Outcome:
        compiled = self._session.compile_cache.compile(self._shape, config)
        if compiled and compiled.status != "ok":
            return compiled
        with self._session.worker_lock:
            if self._cancelled:
                raise CancelledError
            # Trials that ended while this one compiled may have been faster.
            best_us = min(best_us, self._fastest_us)
            outcome = self._run(self._seed, lambda worker: worker.run_trial(config, best_us))
            self._fastest_us = min(self._fastest_us, outcome.us or math.inf)
        return dataclasses.replace(outcome, compile_s=outcome.compile_s + (compiled.compile_s if compiled else 0))


def _stress_test(config: Config, launches: int, worker: BenchmarkWorker) -> Outcome:
    return worker.stress_test(config, launches)
