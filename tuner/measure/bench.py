"""Compile wide, time narrow: a pool of compile workers feeding one timing child."""

import contextlib
import dataclasses
import functools
import logging
import math
import threading
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from typing import Any, Self

from tuner.backends.base import TIMERS, Device, DeviceInfo
from tuner.errors import TunerError
from tuner.measure.ceilings import Ceilings
from tuner.measure.claim import Claim
from tuner.measure.runner import Runner
from tuner.measure.station import Station
from tuner.measure.worker import START_TIMEOUT_S
from tuner.measure.workshop import Workshop
from tuner_db import Outcome, Setup
from tuner_kernels.template import Config, Shape

log = logging.getLogger(__name__)


class Bench:
    """One template on one device. Leaving the `with` block, from any thread and at any time, kills its child."""

    setup: Setup
    info: DeviceInfo
    check: str

    def __init__(self, shop: Workshop, device: Device) -> None:
        self.shop, self.pool, self.label = shop, shop.pool, device.label
        self._device, self.device_lock = device, threading.Lock()
        self.threads = ThreadPoolExecutor(2 * len(shop.pool) + 2)
        self._claim, self._closed = Claim("", self.label), False
        variables = {**device.environment(), **shop.environment}
        self._runner = Station(functools.partial(Runner, shop.kernel, device), variables)

    def __enter__(self) -> Self:
        try:
            self.setup, self.info, self.check = self._runner.ask("describe", timeout_s=START_TIMEOUT_S)
            self._claim = Claim(self.info.uid, self.label)
            if self._closed:
                raise TunerError("the search has ended")
        except BaseException:
            self.__exit__()
            raise
        for warning in self.info.warnings:
            log.warning("%s", warning)
        if self.info.timer in TIMERS:
            # A worker that replaces a crashed one must not choose another timer.
            self._device.timer = self.info.timer
        self.builds = self.shop.builds_for(self.info)
        return self

    def __exit__(self, *_: object) -> None:
        self._closed = True
        self._runner.close()
        self._claim.release()
        self.shop.note(self, searching=False)
        self.threads.shutdown(wait=False)

    def claim(self) -> float:
        """Takes the device until the bench closes, and returns the seconds spent waiting for another search."""
        return self._claim.take()

    def track(self, shape: Shape, seed: int) -> "Track":
        self.builds.begin(shape)
        self.shop.note(self, searching=True)
        return Track(self, shape, seed)

    def ceilings(self) -> Ceilings:
        self.claim()
        with self.device_lock:
            return self._runner.ask("ceilings", timeout_s=START_TIMEOUT_S)

    def run(self, shape: Shape, seed: int, method: str, *args: Any, timeout_s: float | None = None) -> Any:
        def prepare() -> None:
            if self._runner.ask("prepare", shape, seed, timeout_s=START_TIMEOUT_S) != self.setup.template:
                raise TunerError("the template's source changed during the search: run it again")

        self.claim()
        limit_s = timeout_s or self.shop.timeout_s
        return self._runner.attempt(method, *args, timeout_s=limit_s, phase="run", first=prepare)


@contextlib.contextmanager
def alone(
    kernel: str, device: Device, timeout_s: float, trials: float = math.inf, environment: Mapping[str, str] = {}
) -> Iterator[Bench]:
    """A bench with the host's compile pool to itself."""
    with Workshop(kernel, [device], timeout_s, trials, environment) as shop, Bench(shop, device) as bench:
        yield bench


class Track:
    """A bench set to one shape."""

    def __init__(self, bench: Bench, shape: Shape, seed: int) -> None:
        self._bench, self._shape, self._seed = bench, shape, seed
        self._abandoned = False
        self.best_us = math.inf

    @property
    def width(self) -> int:
        return self._bench.shop.width

    def built(self) -> list[Config]:
        return self._bench.builds.built(self._shape)

    def submit(self, config: Config) -> Future[Outcome]:
        return self._bench.threads.submit(self._trial, config)

    def abandon(self) -> None:
        """Trials in flight do not reach the device."""
        self._bench.builds.end(self._shape)
        self._abandoned = True

    def recheck(self, config: Config) -> Outcome:
        """Checks a config on other inputs than the search's."""
        with self._bench.device_lock:
            return self._bench.run(self._shape, self._seed + 1, "measure", config, 0.0)

    def race(self, configs: Sequence[Config]) -> list[list[float]] | Outcome:
        with self._bench.device_lock:
            return self._bench.run(self._shape, self._seed + 1, "race", configs)

    def compare(self, config: Config) -> tuple[list[float], dict[str, list[float]], dict[str, str]]:
        """Our times and each peer's from one race, and why any peer did not run."""
        with self._bench.device_lock:
            # A peer may take minutes to compile.
            result = self._bench.run(self._shape, self._seed, "compare", config, timeout_s=START_TIMEOUT_S)
        if isinstance(result, Outcome):
            raise TunerError(f"the race against the peers failed: {result.message}")
        return result

    def _trial(self, config: Config) -> Outcome:
        built = self._bench.builds.build(self._shape, config)
        if built and built.status != "ok":
            return built
        with self._bench.device_lock:
            if self._abandoned:
                raise CancelledError
            outcome = self._bench.run(self._shape, self._seed, "measure", config, self.best_us)
            self.best_us = min(self.best_us, outcome.us or math.inf)
        return dataclasses.replace(outcome, compile_s=outcome.compile_s + (built.compile_s if built else 0))
