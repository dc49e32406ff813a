"""Times a call on a GPU's own clock, with events or with the profiler. The code is the same for every vendor."""

import time
from collections.abc import Sequence
from typing import Any

import torch

from tuner.backends import profiler
from tuner.backends.base import SHORT_KERNEL_US, Call
from tuner.errors import TimerError, describe_error

_FLUSH_BYTES = 256 * 2**20
_IDLE_S = 0.25
_FLUSHES = (1, 2, 8, 64)
_ATTEMPTS = 8


class GpuTimer:
    """`backend` is "cuda" or "xpu". `method` is "events" or "profiler", and one result never mixes the two."""

    def __init__(self, backend: str, device: str, cache_bytes: int, warm_s: float) -> None:
        self.method = "events"
        self.flush_buffer = torch.empty(max(_FLUSH_BYTES, 2 * cache_bytes) // 4, dtype=torch.int32, device=device)
        self._backend, self._gpu = backend, getattr(torch, backend)
        self._warm_s = warm_s
        self._busy_until = -_IDLE_S

    def flush_l2(self) -> None:
        self.flush_buffer.zero_()

    def time(self, call: Call, count: int, reset: Call) -> list[float]:
        """Warms the clocks if the device was idle, then returns `count` times in microseconds."""
        if time.monotonic() - self._busy_until > _IDLE_S:
            end = time.monotonic() + self._warm_s
            while time.monotonic() < end:
                reset()
                self.flush_l2()
                call()
                self._gpu.synchronize()
        times = self.sample(self.method, call, count, reset)
        self._busy_until = time.monotonic()
        return times

    def sample(self, method: str, call: Call, count: int, reset: Call) -> list[float]:
        """Returns `count` times with no warm-up. A time that is missing or not positive is taken again."""
        timer = self._with_profiler if method == "profiler" else self._with_events
        times: list[float] = []
        for _ in range(_ATTEMPTS):
            times += [us for us in timer(call, count - len(times), reset) if us > 0]
            if len(times) == count:
                return times
        raise TimerError(f"the {method} timer keeps giving times that are missing or not positive")

    def _with_profiler(self, call: Call, count: int, reset: Call) -> list[float]:
        def before() -> None:
            reset()
            self.flush_l2()

        # Nothing synchronises between runs, so the card is under the same load as it is with events.
        return profiler.time_runs(self._backend, call, count, before)

    def _with_events(self, call: Call, count: int, reset: Call) -> list[float]:
        """Queues each run while the device is still busy with a flush, so that it never waits for Python."""

        def batch(runs: int, flushes: Sequence[int]) -> list[float]:
            queued = [self._queue_ahead(call, reset, flushes) for _ in range(runs)]
            self._gpu.synchronize()
            try:
                return [start.elapsed_time(end) * 1e3 for start, end in queued]
            except RuntimeError as error:
                raise TimerError(f"the events timer failed ({describe_error(error)})") from error

        def alone() -> float:
            # From idle, one flush is seldom lead enough for Python.
            return batch(1, _FLUSHES[1:])[0]

        # A run reads up to 1 µs longer with others queued behind it, which counts against whichever rival launches
        # quicker. So short runs go one at a time. Long ones must follow each other, to keep the card under load.
        first = alone()
        return [
            first,
            *(batch(count - 1, _FLUSHES) if first > SHORT_KERNEL_US else (alone() for _ in range(count - 1))),
        ]

    def _queue_ahead(self, call: Call, reset: Call, flushes: Sequence[int]) -> tuple[Any, Any]:
        # As few flushes as will do: a power-limited card rests during them, and then runs faster than it can keep up.
        for count in flushes:
            start, end = self._gpu.Event(enable_timing=True), self._gpu.Event(enable_timing=True)
            reset()
            for _ in range(count):
                self.flush_l2()
            start.record()
            call()
            end.record()
            if not start.query():
                break
        # A call that synchronises can never be got ahead of, and is timed as it is.
        return start, end
