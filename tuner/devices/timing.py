"""Timing on a GPU's own clock, for any vendor's events."""

import time
from collections.abc import Sequence
from typing import Any

import torch

from tuner.devices.base import Call

_WIPE_BYTES = 256 * 2**20
_IDLE_S = 0.25
_WIPES = (1, 8, 64)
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

    def warm(self, calls: Sequence[Call]) -> None:
        """Brings the clocks up with the real work, if the device has been idle."""
        if time.monotonic() - self._busy_until > _IDLE_S:
            end, turn = time.monotonic() + self._warm_s, 0
            while time.monotonic() < end:
                self.wipe_cache()
                calls[turn % len(calls)]()
                self._gpu.synchronize()
                turn += 1
        self.mark_busy()

    def mark_busy(self) -> None:
        self._busy_until = time.monotonic()

    def between_events(self, calls: Sequence[Call]) -> list[float]:
        """Times each call while the device is still busy with a wipe, so that it never waits for Python."""
        self.warm(calls)
        times: dict[int, float] = {}
        for _ in range(_ATTEMPTS):
            queued = {}
            for index in (index for index in range(len(calls)) if index not in times):
                queued[index] = self._queue_ahead(calls[index])
            self._gpu.synchronize()
            samples = {index: start.elapsed_time(end) * 1e3 for index, (start, end) in queued.items()}
            times |= {index: us for index, us in samples.items() if us > 0}
            if len(times) == len(calls):
                self.mark_busy()
                return [times[index] for index in range(len(calls))]
        raise RuntimeError("the device's events keep giving times that are not positive")

    def _queue_ahead(self, call: Call) -> tuple[Any, Any]:
        # As few wipes as will do: a power-limited card rests during them, and then runs faster than it can keep up.
        for wipes in _WIPES:
            start, end = self._gpu.Event(enable_timing=True), self._gpu.Event(enable_timing=True)
            for _ in range(wipes):
                self.wipe_cache()
            start.record()
            call()
            end.record()
            if not start.query():
                break
        # A call that synchronises can never be got ahead of, and is timed as it is.
        return start, end
