"""Times a call on a GPU's own clock, with events or with the profiler. The code is the same for every vendor."""

import functools
import time
from collections.abc import Sequence
from typing import Any

import torch

from tuner.backends import profiler
from tuner.backends.base import SHORT_KERNEL_US, Call
from tuner.errors import TimerError, describe_error

_FLUSH_BYTES = 256 * 2**20
_IDLE_S = 0.25
# How many flushes to queue before a run, tried in order until they outlast the launch overhead.
_FLUSH_COUNTS = (1, 2, 4, 8, 64)
_MAX_ATTEMPTS = 8
# About how long the host takes to queue a burst of checked launches.
_DELAY_US = 6000


class GpuTimer:
    """Times calls on one GPU, and flushes its L2 cache before each run.

    `backend` is "cuda" or "xpu". `method` is "events" or "profiler", and one result never mixes the two.
    """

    def __init__(self, backend: str, device: str, cache_bytes: int, warmup_s: float) -> None:
        self.method = "events"
        self.flush_buffer = torch.empty(max(_FLUSH_BYTES, 2 * cache_bytes) // 4, dtype=torch.int32, device=device)
        self._backend, self._gpu = backend, getattr(torch, backend)
        self._warmup_s = warmup_s
        self._busy_until = -_IDLE_S

    def flush_l2(self) -> None:
        """Evicts the L2 cache by overwriting a buffer that is larger than it."""
        self.flush_buffer.zero_()

    def delay_queue(self) -> None:
        """Keeps the GPU busy with flushes while the host queues what follows."""
        for _ in range(min(int(_DELAY_US / self._flush_us) + 1, _FLUSH_COUNTS[-1])):
            self.flush_l2()

    @functools.cached_property
    def _flush_us(self) -> float:
        self._gpu.synchronize()
        start = time.perf_counter()
        self.flush_l2()
        self._gpu.synchronize()
        return (time.perf_counter() - start) * 1e6

    def time(self, call: Call, count: int, reset: Call) -> list[float]:
        """Returns `count` times in microseconds. If the device was idle, first runs `call` to raise its clocks."""
        if time.monotonic() - self._busy_until > _IDLE_S:
            end = time.monotonic() + self._warmup_s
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
        for _ in range(_MAX_ATTEMPTS):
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
        """Times runs with events. Each is queued while a flush is still running, so launch overhead is not counted."""

        def batch(runs: int, flushes: Sequence[int]) -> list[tuple[float, int]]:
            queued = [self._queue_ahead(call, reset, flushes) for _ in range(runs)]
            self._gpu.synchronize()
            try:
                return [(start.elapsed_time(end) * 1e3, used) for start, end, used in queued]
            except RuntimeError as error:
                raise TimerError(f"the events timer failed ({describe_error(error)})") from error

        # On an idle device, a single flush usually ends before Python has queued the launch.
        flushes: Sequence[int] = _FLUSH_COUNTS[1:]
        [(first, used)] = batch(1, flushes)
        # A run measures up to 1 µs longer with others queued behind it, which penalises the config that launches
        # faster. So short kernels are timed one run at a time. Long ones run back to back, to keep the GPU under load.
        if first > SHORT_KERNEL_US:
            return [first, *(us for us, _ in batch(count - 1, _FLUSH_COUNTS))]
        times = [first]
        while len(times) < count:
            # A slow host would fail with fewer flushes again. The largest count is only for a stall, so it is not kept.
            flushes = flushes[min(flushes.index(used), len(flushes) - 2) :]
            [(us, used)] = batch(1, flushes)
            times.append(us)
        return times

    def _queue_ahead(self, call: Call, reset: Call, flushes: Sequence[int]) -> tuple[Any, Any, int]:
        """Queues one run behind enough flushes that the GPU is still busy. Returns its two events, and that count."""
        # Use as few as possible: a power-limited GPU recovers during a flush, then runs above its sustained speed.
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
        # If `call` synchronises, no number of flushes is enough, and the last attempt is used.
        return start, end, count
