"""Timing on a GPU's own clock, for any vendor's events."""

import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

from tuner.devices.base import LIGHT_US, Call

Timer = Callable[[Call, int, Call], list[float]]

_WIPE_BYTES = 256 * 2**20
_IDLE_S = 0.25
_WIPES = (1, 2, 8, 64)
_ATTEMPTS = 8


class Stopwatch:
    """`gpu` is torch.cuda or torch.xpu."""

    def __init__(self, gpu: Any, device: str, cache_bytes: int, warm_s: float) -> None:
        self._gpu = gpu
        self._warm_s = warm_s
        self._buffer = torch.empty(max(_WIPE_BYTES, 2 * cache_bytes) // 4, dtype=torch.int32, device=device)
        self._busy_until = -_IDLE_S

    def wipe_cache(self) -> None:
        self._buffer.zero_()

    def sample(self, timer: Timer, call: Call, count: int, reset: Call) -> list[float]:
        """`count` positive times from `timer`, with the clocks warm."""
        if time.monotonic() - self._busy_until > _IDLE_S:
            end = time.monotonic() + self._warm_s
            while time.monotonic() < end:
                reset()
                self.wipe_cache()
                call()
                self._gpu.synchronize()
        times: list[float] = []
        for _ in range(_ATTEMPTS):
            times += [us for us in timer(call, count - len(times), reset) if us > 0]
            if len(times) == count:
                self._busy_until = time.monotonic()
                return times
        raise RuntimeError("the device keeps giving times that are missing or not positive")

    def between_events(self, call: Call, count: int, reset: Call) -> list[float]:
        """Times each run while the device is still busy with a wipe, so that it never waits for Python."""

        def batch(runs: int, ladder: Sequence[int]) -> list[float]:
            queued = [self._queue_ahead(call, reset, ladder) for _ in range(runs)]
            self._gpu.synchronize()
            return [start.elapsed_time(end) * 1e3 for start, end in queued]

        def alone() -> float:
            # From idle, one wipe is seldom lead enough for Python.
            return batch(1, _WIPES[1:])[0]

        # A run reads up to 1 µs longer with others queued behind it, which counts against whichever rival launches
        # quicker. So short runs go one at a time. Long ones must follow each other, to keep the card under load.
        first = alone()
        return [first, *(batch(count - 1, _WIPES) if first > LIGHT_US else (alone() for _ in range(count - 1)))]

    def _queue_ahead(self, call: Call, reset: Call, ladder: Sequence[int]) -> tuple[Any, Any]:
        # As few wipes as will do: a power-limited card rests during them, and then runs faster than it can keep up.
        for wipes in ladder:
            start, end = self._gpu.Event(enable_timing=True), self._gpu.Event(enable_timing=True)
            reset()
            for _ in range(wipes):
                self.wipe_cache()
            start.record()
            call()
            end.record()
            if not start.query():
                break
        # A call that synchronises can never be got ahead of, and is timed as it is.
        return start, end
