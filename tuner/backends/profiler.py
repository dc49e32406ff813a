"""Reads from the PyTorch profiler how long each run of a call kept the GPU busy."""

import bisect
import contextlib
import math
import statistics
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch.autograd import DeviceType

from tuner.backends.base import Call
from tuner.errors import TimerError, describe_error

Interval = tuple[int, int]  # start and end, in nanoseconds

_SPAN = "tuner::timed_call"


def time_runs(backend: str, call: Call, count: int, before: Call) -> list[float]:
    """Returns each run's time in microseconds, leaving out any run for which the profiler lost a record."""
    runs = record_runs(backend, call, count, before)
    usual = statistics.median_high(map(len, runs)) if runs else 0
    return [busy_us(run) for run in runs if run and len(run) >= usual and all(start < end for start, end in run)]


def record_runs(backend: str, call: Call, count: int, before: Call) -> list[list[Interval]]:
    """Returns the intervals of each run's kernels, copies and memsets. `before` precedes every run, unrecorded."""
    with _as_timer_error():
        session = torch.autograd.profiler.profile(use_device=backend, use_kineto=True)
        session.__enter__()
    try:
        for _ in range(count):
            before()
            # The profiler links device work to the innermost torch op, and a Triton launch is none. This span counts
            # as an op. The public `record_function` is a user scope, and does not.
            with torch._C._profiler._RecordFunctionFast(_SPAN):
                call()
        getattr(torch, backend).synchronize()
    finally:
        with _as_timer_error():
            session.__exit__(None, None, None)
    assert session.kineto_results is not None
    # Use the raw events: torch takes longer to parse them than the runs took.
    return _group_by_run(session.kineto_results.events())


def busy_us(intervals: Iterable[Interval]) -> float:
    """Returns the length of the intervals' union. Kernels overlap under programmatic dependent launch."""
    total, covered_until = 0.0, -math.inf
    for start, end in sorted(intervals):
        total += max(end - max(start, covered_until), 0)
        covered_until = max(end, covered_until)
    return total / 1e3


def _group_by_run(events: Sequence[Any]) -> list[list[Interval]]:
    # A user scope also appears on the device, as one record from its first kernel's start to its last one's end.
    events = [event for event in events if not event.is_user_annotation()]
    # Calls into the driver are host events too, but they link to an op, and have ids from another series.
    ops = [event for event in events if event.device_type() == DeviceType.CPU and not event.linked_correlation_id()]
    spans = sorted((op.start_ns(), op.end_ns()) for op in ops if op.name() == _SPAN)
    runs: list[list[Interval]] = [[] for _ in spans]
    run_of_op = {}
    for op in ops:
        index = bisect.bisect(spans, (op.start_ns(), math.inf)) - 1
        if op.correlation_id() and index >= 0 and op.start_ns() <= spans[index][1]:
            run_of_op[op.correlation_id()] = runs[index]
    for event in events:
        if event.device_type() != DeviceType.CPU and event.linked_correlation_id() in run_of_op:
            run_of_op[event.linked_correlation_id()].append((event.start_ns(), event.end_ns()))
    return runs


@contextlib.contextmanager
def _as_timer_error() -> Iterator[None]:
    try:
        yield
    except (AssertionError, RuntimeError) as error:
        raise TimerError(f"the profiler failed ({describe_error(error)})") from error
