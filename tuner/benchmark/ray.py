"""Measures on a Ray cluster's devices. Ray places and restarts the actors; the search and its database stay here."""

import contextlib
import logging
import math
import socket
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Self, TypeVar
from urllib.parse import urlsplit

import ray

from tuner.backends.base import DeviceInfo
from tuner.benchmark.interface import PeakRates, PeerRounds, RoundTimes
from tuner.benchmark.local import LocalBenchmarker, LocalSession
from tuner.benchmark.process import SearchEnded
from tuner.benchmark.ray_actor import DeviceActor, TemplateBundle
from tuner.errors import BadInput, TunerError, describe_error
from tuner.templates import TemplateSpec
from tuner_db import Outcome, Setup
from tuner_kernels.template import Config, Shape

log = logging.getLogger(__name__)

T = TypeVar("T")

_MODEL_RESOURCE = "accelerator_type:"
# More than a session's trials in flight, with those that were cancelled.
_MAX_CONCURRENT_CALLS = 128
_CONNECT_S, _CLOSE_S, _POLL_S = 10, 5, 0.5
# Longer than a worker takes to start on a free device.
_WARN_AFTER_S = 10


class RayExecutor:
    """The `Executor` for a running Ray cluster."""

    def __init__(self, address: str, device: str, timer: str | None = None) -> None:
        self.backend, self._timer = device.lower().removesuffix(":all"), timer
        if self.backend not in ("auto", "xpu", "cuda", "cpu"):
            raise BadInput(f"Ray chooses among the devices, so --device cannot be {device}: use auto, xpu, cuda or cpu")
        _connect(address)
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        has_gpus = any(node.get("GPU") for node in nodes)
        self.backend = "cpu" if self.backend == "auto" and not has_gpus else self.backend
        self.timing = "interpreter" if self.backend == "cpu" else "device"
        self._resource = "CPU" if self.backend == "cpu" else "GPU"
        # Both are by model of accelerator.
        counts: Counter[str] = Counter()
        self._max_per_node: Counter[str] = Counter()
        for node in nodes:
            models = (name for name in node if name.startswith(_MODEL_RESOURCE))
            model = "" if self.backend == "cpu" else next(models, "")
            if self.backend in ("auto", "cpu") or not model or ("intel" in model.lower()) == (self.backend == "xpu"):
                counts[model] += int(node.get(self._resource, 0))
                self._max_per_node[model] = max(self._max_per_node[model], int(node.get(self._resource, 0)))
        self._counts = +counts
        if not self._counts:
            raise BadInput(
                f"the Ray cluster has no {self.backend} device: start a node that has one, or change --device"
            )

    def keeping_workers(
        self, first: TemplateSpec | None, timeout_s: float, max_trials: float
    ) -> contextlib.nullcontext[Self]:
        """Return this executor. Each kernel gets new actors, which lets Ray give the devices to others in between."""
        return contextlib.nullcontext(self)

    @contextlib.contextmanager
    def sessions(
        self, kernel: TemplateSpec, timeout_s: float, max_shapes: int, max_trials: float = math.inf
    ) -> Iterator[list[list["RaySession"]]]:
        """Start an actor for each device, but no more of one model than there are shapes."""
        bundle = TemplateBundle.pack(kernel)

        def start(model: str) -> RaySession:
            actor_class: Any = ray.remote(DeviceActor).options(
                num_cpus=int(self._resource == "CPU"),
                num_gpus=int(self._resource == "GPU"),
                resources={model: 0.001} if model else {},
                scheduling_strategy="SPREAD",
                max_concurrency=_MAX_CONCURRENT_CALLS,
                max_restarts=-1,
                max_task_retries=-1,
            )
            cpu_share = 1 / self._max_per_node[model]
            actor = actor_class.remote(bundle, self.backend, self._timer, timeout_s, max_shapes * max_trials, cpu_share)
            return RaySession(actor, f"a device ({model.removeprefix(_MODEL_RESOURCE) or self.backend})")

        with contextlib.ExitStack() as stack:
            yield [
                [stack.push(start(model)) for _ in range(min(count, max_shapes))]
                for model, count in self._counts.items()
            ]


class RaySession:
    """The `DeviceSession` for a remote `DeviceActor`."""

    setup: Setup
    info: DeviceInfo
    check_version: str
    # Only this host's compile workers can be kept busy from here.
    precompiler = None

    def __init__(self, actor: Any, label: str) -> None:
        self.actor, self.label = actor, label
        self.threads = ThreadPoolExecutor(_MAX_CONCURRENT_CALLS)
        self._ready, self._closing, self._closed = False, threading.Lock(), False

    def __enter__(self) -> Self:
        start = time.monotonic()
        self.wait(self.actor.__ray_ready__.remote(), "Ray to find")
        self._queued_s = time.monotonic() - start
        self.setup, self.info, self.check_version, self.max_in_flight = self.wait(self.actor.describe.remote())
        for warning in self.info.warnings:
            log.warning("%s", warning)
        self._ready = True
        return self

    def __exit__(self, *_: object) -> None:
        """Close and kill the actor. That frees its device for an actor that Ray restarts after losing a node."""
        with self._closing:
            if not self._closed:
                self._closed = True
                if self._ready:
                    ray.wait([self.actor.close.remote()], timeout=_CLOSE_S)
                ray.kill(self.actor)
                self.threads.shutdown(wait=False)

    def precompiler_of(self, kernel: TemplateSpec) -> None:
        """Return None, as `precompiler` does."""

    def lock_device(self) -> float:
        """Lock the actor's device, and return the seconds waited for that and in Ray's queue."""
        return self._queued_s + self._call(LocalSession.lock_device, "another search to be done with")

    def benchmarker(self, shape: Shape, seed: int, reference: Config | None = None) -> "RayBenchmarker":
        """Return a benchmarker for a shape."""
        return RayBenchmarker(self, shape, seed, reference)

    def measure_peak_rates(self) -> PeakRates:
        """Time a large matmul and a large copy on the actor's device."""
        return self._call(LocalSession.measure_peak_rates)

    def wait(self, reference: Any, waiting_for: str = "") -> Any:
        """Return the result of a remote call. `waiting_for` words the warning if it takes long."""
        polls = 0
        while not (self._closed or ray.wait([reference], timeout=_POLL_S)[0]):
            polls += 1
            if waiting_for and polls == _WARN_AFTER_S / _POLL_S:
                log.warning("Waiting for %s %s.", waiting_for, self.label)
        if self._closed:
            raise SearchEnded
        try:
            return ray.get(reference)
        except ray.exceptions.RayError as error:
            cause = getattr(error, "cause", error)
            if isinstance(cause, TunerError):
                raise cause from error
            raise TunerError(f"{self.label}: {describe_error(cause)}") from error

    def _call(self, work: Callable[[LocalSession], T], waiting_for: str = "") -> T:
        return self.wait(self.actor.on_session.remote(self.setup, work), waiting_for)


class RayBenchmarker:
    """The `Benchmarker` for a Ray session. Each method runs on the actor's `LocalBenchmarker`."""

    def __init__(self, session: RaySession, shape: Shape, seed: int, reference: Config | None) -> None:
        self._session, self._arguments = session, (shape, seed, reference)
        self.max_in_flight = session.max_in_flight
        self._precompiled = self._call(LocalBenchmarker.precompiled)

    def precompiled(self) -> list[Config]:
        """Return the configs that needed no compile when the shape's search began."""
        return self._precompiled

    def submit(self, config: Config, best_us: float = math.inf) -> Future[Outcome]:
        """Start a trial on the actor."""
        reference = self._start(lambda remote: remote.submit(config, best_us).result())
        return self._session.threads.submit(self._session.wait, reference)

    def cancel_pending(self) -> None:
        """Keep submitted trials from reaching the device."""
        self._call(LocalBenchmarker.cancel_pending)

    def recheck(self, config: Config, best_us: float = 0.0) -> Outcome:
        """Run a config's trial again, on other inputs."""
        return self._call(lambda remote: remote.recheck(config, best_us))

    def stress_test(self, config: Config) -> Outcome:
        """Check many launches of a config."""
        return self._call(lambda remote: remote.stress_test(config))

    def time_interleaved(self, configs: Sequence[Config]) -> RoundTimes | Outcome:
        """Time several configs in alternating rounds."""
        return self._call(lambda remote: remote.time_interleaved(configs))

    def time_with_peers(self, config: Config) -> PeerRounds:
        """Time a config and the template's peers in alternating rounds."""
        return self._call(lambda remote: remote.time_with_peers(config))

    def _start(self, work: Callable[[LocalBenchmarker], object]) -> Any:
        return self._session.actor.on_benchmarker.remote(self._session.setup, *self._arguments, work)

    def _call(self, work: Callable[[LocalBenchmarker], T]) -> T:
        return self._session.wait(self._start(work))


def _connect(address: str) -> None:
    """Connect to a cluster that is running. Ray itself would take "local" as an order to start one."""
    if ray.is_initialized():
        return
    try:
        if address != "auto":
            # Ray would try an unreachable address for many minutes.
            url = urlsplit(address if "://" in address else f"//{address}")
            if not (url.hostname and url.port):
                raise ValueError("it needs a host and a port")
            socket.create_connection((url.hostname, url.port), _CONNECT_S).close()
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    except (OSError, ValueError) as error:
        raise BadInput(f"cannot reach Ray at {address} ({error}): give the head's HOST:PORT, or auto") from error
