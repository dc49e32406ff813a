"""What runs on a Ray node: the same bench as a local search's, for the one device that Ray gave it."""

import contextlib
import tempfile
import threading
from pathlib import Path
from typing import Any

from tuner import backends
from tuner.backends.base import DeviceInfo
from tuner.errors import TunerError
from tuner.fleet.luggage import Luggage
from tuner.measure.bench import Bench, Track
from tuner.measure.workshop import Workshop
from tuner_db import Outcome, Setup, canonical
from tuner_kernels.template import Config, Shape


class Actor:
    """Ray may start it afresh on another node between any two calls, so each call says all that it needs."""

    def __init__(
        self, luggage: Luggage, kind: str, timeout_s: float, trials: float, share: float, timer: str | None = None
    ) -> None:
        self._recipe = luggage, kind, timeout_s, trials, share, timer
        self._stack = contextlib.ExitStack()
        self._lock = threading.Lock()
        self._bench: Bench | None = None
        self._tracks: dict[tuple[str, int], Track] = {}

    def describe(self) -> tuple[Setup, DeviceInfo, str, int]:
        bench = self._opened()
        return bench.setup, bench.info, bench.check, bench.shop.width

    def on_bench(self, setup: Setup, method: str) -> Any:
        return getattr(self._checked(setup), method)()

    def on_track(self, setup: Setup, shape: Shape, seed: int, method: str, *args: Any) -> Any:
        return getattr(self._track(setup, shape, seed), method)(*args)

    def trial(self, setup: Setup, shape: Shape, seed: int, config: Config, best_us: float) -> Outcome:
        track = self._track(setup, shape, seed)
        track.best_us = min(track.best_us, best_us)
        return track.submit(config).result()

    def close(self) -> None:
        self._stack.close()

    def _opened(self) -> Bench:
        # Not in the constructor, whose errors Ray would report as a dead actor.
        with self._lock:
            if self._bench is None:
                luggage, kind, timeout_s, trials, share, timer = self._recipe
                spec = luggage.unpack(Path(self._stack.enter_context(tempfile.TemporaryDirectory())))
                device = backends.choose_device(kind, timer)
                shop = self._stack.enter_context(Workshop(spec, [device], timeout_s, trials, share=share))
                self._bench = self._stack.enter_context(Bench(shop, device))
            return self._bench

    def _checked(self, setup: Setup) -> Bench:
        if (bench := self._opened()).setup != setup:
            raise TunerError(
                "a worker came back on another kind of device, driver, timer or Triton: run the search again"
            )
        return bench

    def _track(self, setup: Setup, shape: Shape, seed: int) -> Track:
        bench = self._checked(setup)
        with self._lock:
            if (key := (canonical(shape), seed)) not in self._tracks:
                self._tracks[key] = bench.track(shape, seed)
            return self._tracks[key]
