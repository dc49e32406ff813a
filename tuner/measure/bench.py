"""Compile wide, time narrow: a pool of compile workers feeding one timing child."""

import dataclasses
import functools
import logging
import math
import os
import queue
import threading
from collections.abc import Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from typing import Any, Self

from tuner.devices.base import Device, DeviceInfo
from tuner.errors import TunerError
from tuner.measure.compiler import Compiler, Unbuilt
from tuner.measure.runner import Runner
from tuner.measure.station import Station
from tuner.measure.worker import START_TIMEOUT_S
from tuner_db import Outcome, Setup
from tuner_kernels.template import Config, Shape

log = logging.getLogger(__name__)

_MOST_COMPILERS = 32
_COMPILER_BYTES = 2**30


class Bench:
    """One template on one device. Leaving the `with` block kills every child."""

    setup: Setup
    info: DeviceInfo

    def __init__(self, kernel: str, device: Device, timeout_s: float, trials: float = math.inf) -> None:
        self._kernel, self._device = kernel, device
        self.timeout_s = timeout_s
        self._compiler_count = (
            int(min(_room_for_compilers(), _MOST_COMPILERS, trials)) if device.timing == "device" else 0
        )
        # One trial more than there are compilers keeps them busy while the device times.
        self.width = self._compiler_count + 1
        self.threads = ThreadPoolExecutor(2 * self.width)
        self._stations: list[Station] = []
        self._idle: queue.LifoQueue[Station] = queue.LifoQueue()
        self.device_lock = threading.Lock()
        self._warned = False

    def __enter__(self) -> Self:
        try:
            self._runner = self._start(functools.partial(Runner, self._kernel, self._device))
            for _ in range(self._compiler_count):
                self._idle.put(self._start(functools.partial(Compiler, self._kernel), OMP_NUM_THREADS="1"))
            self.setup, self.info = self._runner.ask("describe", timeout_s=START_TIMEOUT_S)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        with ThreadPoolExecutor(self.width) as closers:
            closers.map(Station.close, self._stations)
        self.threads.shutdown(cancel_futures=True)

    def track(self, shape: Shape, seed: int) -> "Track":
        return Track(self, shape, seed)

    def build(self, shape: Shape, config: Config) -> Outcome | None:
        """None if there is no pool or it could not tell."""
        if not self._compiler_count:
            return None
        station = self._idle.get()
        try:
            built = station.attempt(
                "build", config, self.info.hardware.shared_bytes, timeout_s=self.timeout_s, phase="compile",
                first=lambda: station.ask("prepare", self.info.target, shape, timeout_s=START_TIMEOUT_S),
            )  # fmt: skip
        finally:
            self._idle.put(station)
        if not isinstance(built, Unbuilt):
            return built
        if not (built.reached_compiler or self._warned):
            self._warned = True
            log.warning("Compiling one config at a time, since the template fails on meta tensors: %s", built.reason)
        return None

    def run(self, shape: Shape, seed: int, method: str, *args: Any) -> Any:
        def prepare() -> None:
            if self._runner.ask("prepare", shape, seed, timeout_s=START_TIMEOUT_S) != self.setup.template:
                raise TunerError("the template's source changed during the search: run it again")

        return self._runner.attempt(method, *args, timeout_s=self.timeout_s, phase="run", first=prepare)

    def _start(self, make_server: Any, **environment: str) -> Station:
        self._stations.append(Station(make_server, self._device.environment() | environment))
        return self._stations[-1]


class Track:
    """A bench set to one shape."""

    def __init__(self, bench: Bench, shape: Shape, seed: int) -> None:
        self._bench, self._shape, self._seed = bench, shape, seed
        self._abandoned = False
        self.width = bench.width
        self.best_us = math.inf

    def submit(self, config: Config) -> Future[Outcome]:
        return self._bench.threads.submit(self._trial, config)

    def abandon(self) -> None:
        """Trials in flight finish compiling, which fills the cache, but do not reach the device."""
        self._abandoned = True

    def recheck(self, config: Config) -> Outcome:
        """Checks a config on other inputs than the search's."""
        with self._bench.device_lock:
            return self._bench.run(self._shape, self._seed + 1, "measure", config, 0.0)

    def race(self, configs: Sequence[Config]) -> list[list[float]] | Outcome:
        with self._bench.device_lock:
            return self._bench.run(self._shape, self._seed + 1, "race", configs)

    def _trial(self, config: Config) -> Outcome:
        built = self._bench.build(self._shape, config)
        if built and built.status != "ok":
            return built
        with self._bench.device_lock:
            if self._abandoned:
                raise CancelledError
            outcome = self._bench.run(self._shape, self._seed, "measure", config, self.best_us)
            self.best_us = min(self.best_us, outcome.us or math.inf)
        return dataclasses.replace(outcome, compile_s=outcome.compile_s + (built.compile_s if built else 0))


def _room_for_compilers() -> int:
    """Every core but the timing child's, as far as memory allows."""
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return max(min(len(os.sched_getaffinity(0)) - 1, memory // _COMPILER_BYTES), 1)
