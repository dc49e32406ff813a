"""Compile wide, time narrow: a pool of compile workers feeding one timing child."""

import dataclasses
import functools
import math
import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import CancelledError, Future
from typing import Any, Self

from tuner.devices.base import Device, DeviceInfo
from tuner.errors import TunerError
from tuner.measure.builds import Builds
from tuner.measure.ceilings import Ceilings
from tuner.measure.compiler import Compiler
from tuner.measure.pool import Pool, room_for_workers
from tuner.measure.runner import Runner
from tuner.measure.station import Station
from tuner.measure.worker import START_TIMEOUT_S
from tuner_db import Outcome, Setup
from tuner_kernels.template import Config, Shape


class Bench:
    """One template on one device. Leaving the `with` block kills every child."""

    setup: Setup
    info: DeviceInfo
    check: str

    def __init__(
        self,
        kernel: str,
        device: Device,
        timeout_s: float,
        trials: float = math.inf,
        environment: Mapping[str, str] = {},
    ) -> None:
        self._kernel, self._device, self._environment = kernel, device, environment
        self.timeout_s = timeout_s
        # The timing child keeps a core to itself.
        self._compilers = int(min(room_for_workers(spare_cores=1), trials)) if device.timing == "device" else 0
        # One trial more than there are compilers keeps them busy while the device times.
        self.width = self._compilers + 1
        self.device_lock = threading.Lock()

    def __enter__(self) -> Self:
        self._runner = Station(functools.partial(Runner, self._kernel, self._device), self._variables())
        self.pool = Pool(functools.partial(Compiler, self._kernel), self._variables(), self._compilers)
        try:
            self.setup, self.info, self.check = self._runner.ask("describe", timeout_s=START_TIMEOUT_S)
        except BaseException:
            self.__exit__()
            raise
        self.builds = Builds(self.pool, self.info, self.timeout_s)
        return self

    def __exit__(self, *_: object) -> None:
        self._runner.close()
        self.pool.__exit__()

    def _variables(self) -> dict[str, str]:
        return {**self._device.environment(), **self._environment}

    def track(self, shape: Shape, seed: int) -> "Track":
        self.builds.begin(shape)
        return Track(self, shape, seed)

    def ceilings(self) -> Ceilings:
        with self.device_lock:
            return self._runner.ask("ceilings", timeout_s=START_TIMEOUT_S)

    def run(self, shape: Shape, seed: int, method: str, *args: Any, timeout_s: float | None = None) -> Any:
        def prepare() -> None:
            if self._runner.ask("prepare", shape, seed, timeout_s=START_TIMEOUT_S) != self.setup.template:
                raise TunerError("the template's source changed during the search: run it again")

        return self._runner.attempt(method, *args, timeout_s=timeout_s or self.timeout_s, phase="run", first=prepare)


class Track:
    """A bench set to one shape."""

    def __init__(self, bench: Bench, shape: Shape, seed: int) -> None:
        self._bench, self._shape, self._seed = bench, shape, seed
        self._abandoned = False
        self.width = bench.width
        self.best_us = math.inf

    def built(self) -> list[Config]:
        return self._bench.builds.built(self._shape)

    def submit(self, config: Config) -> Future[Outcome]:
        return self._bench.pool.threads.submit(self._trial, config)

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
