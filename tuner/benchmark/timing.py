"""Timing procedures on top of a device's timer: fair comparisons of several calls, and the device's peak rates."""

import contextlib
import dataclasses
import random
import statistics
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch

from tuner.backends.base import SHORT_KERNEL_US, Call, Device
from tuner.benchmark.interface import PeakRates, RoundTimes

_MAX_SHORT_KERNEL_RUNS = 16
_PEAK_MATMUL_SIZE, _PEAK_COPY_BYTES, _PEAK_RUNS = 8192, 2**30, 100


class TimingSchedule(NamedTuple):
    """How `time_interleaved` spends its time. In each round, every call is run several times in a row."""

    rounds: int
    seconds: float  # for one call in one round
    max_runs: int  # of one call in one round
    warm_up: float  # the share of those runs that is discarded

    def runs(self, us: float) -> int:
        """Return how often a call of this length runs in a round. The L2 flush before each run takes time too."""
        limit = self.max_runs if us > SHORT_KERNEL_US else _MAX_SHORT_KERNEL_RUNS
        return min(int(self.seconds * 1e6 / (us + SHORT_KERNEL_US)) + 1, limit)


# A power-limited GPU takes about 100 ms to settle at a clock rate that it can sustain.
_SETTLE_S, _MAX_SETTLE_RUNS = 0.1, 1000
# The re-benchmark looks for the fastest config in sustained use, so it drops the runs that follow another config's.
# Peers alternate quickly, so that all share one clock rate.
REBENCHMARK = TimingSchedule(rounds=7, seconds=0.04, max_runs=400, warm_up=0.25)
# A captured kernel runs between its program's other kernels, so it never settles at a clock rate of its own.
CAPTURED = TimingSchedule(rounds=7, seconds=0.02, max_runs=200, warm_up=0.0)
PEERS = TimingSchedule(rounds=9, seconds=0.025, max_runs=80, warm_up=0.0)


def time_interleaved(
    time: Callable[[Call, int], list[float]], calls: Sequence[Call], schedule: TimingSchedule
) -> RoundTimes:
    """Return each call's median time in each round. The order is shuffled every round, so drift favours none."""
    estimates = [time(call, 1)[0] for call in calls]
    time(calls[0], schedule._replace(seconds=_SETTLE_S, max_runs=_MAX_SETTLE_RUNS).runs(estimates[0]))
    times: RoundTimes = [[] for _ in calls]
    rng = random.Random(0)
    for _ in range(schedule.rounds):
        for index in rng.sample(range(len(calls)), len(calls)):
            samples = time(calls[index], schedule.runs(estimates[index]))
            times[index].append(statistics.median(samples[int(len(samples) * schedule.warm_up) :]))
    return times


def measure_peak_rates(device: Device) -> PeakRates:
    """Time torch's own matmul and copy at sizes that saturate the device."""

    def us(call: Call) -> float:
        # The first half is dropped, because a GPU that was idle cannot sustain its first speed.
        return statistics.median(device.time(call, 2 * _PEAK_RUNS, lambda: None)[_PEAK_RUNS:])

    def tflops(call: Call, size: int = _PEAK_MATMUL_SIZE) -> float:
        return 2 * size**3 / us(call) / 1e6

    def fp32_tflops(*, tf32: bool) -> float:
        # True fp32 is over ten times slower than bf16, so it is timed on smaller matrices.
        size = _PEAK_MATMUL_SIZE if tf32 else _PEAK_MATMUL_SIZE // 2
        x, w = a[:size, :size].float(), b[:size, :size].float()
        with _tf32_allowed(tf32, x.device):
            return tflops(lambda: x @ w.T, size)

    size = _PEAK_MATMUL_SIZE, _PEAK_MATMUL_SIZE
    a, b = (torch.randn(size, dtype=torch.bfloat16, device=device.torch_device) for _ in range(2))
    source = torch.randn(_PEAK_COPY_BYTES // 4, device=device.torch_device)
    target = torch.empty_like(source)
    rates = PeakRates(tflops(lambda: a @ b.T), 2 * _PEAK_COPY_BYTES / us(lambda: target.copy_(source)) / 1e3)
    try:
        x, w, one = a.to(torch.float8_e4m3fn), b.to(torch.float8_e4m3fn), source.new_ones(())
        fp8 = tflops(lambda: torch._scaled_mm(x, w.T, one, one, out_dtype=torch.bfloat16))
    except (RuntimeError, ValueError):
        fp8 = 0.0
    return dataclasses.replace(
        rates, tflops_8bit=fp8, tflops_tf32=fp32_tflops(tf32=True), tflops_fp32=fp32_tflops(tf32=False)
    )


@contextlib.contextmanager
def _tf32_allowed(allowed: bool, device: torch.device) -> Iterator[None]:
    with contextlib.ExitStack() as restore:
        if device.type == "xpu":
            restore.callback(setattr, torch.backends.mkldnn, "allow_tf32", torch.backends.mkldnn.allow_tf32)
            torch.backends.mkldnn.allow_tf32 = allowed  # type: ignore[assignment]
        else:
            restore.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            torch.set_float32_matmul_precision("high" if allowed else "highest")
        yield
