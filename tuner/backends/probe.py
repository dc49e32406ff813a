"""The start-up probe: times a small Triton kernel with the profiler and with events, and checks that they agree."""

import functools
from typing import Any

import torch
import triton
import triton.language as tl

from tuner.backends.gpu_timer import GpuTimer
from tuner.errors import TimerError, TunerError

_BLOCK = 1024
_RUNS, _MAX_ATTEMPTS = 5, 3
# Wide enough for clocks that are still rising. A kernel counted twice, or with the flush before it, is off by 50%.
_TOLERANCE = 0.2


@triton.jit
def increment_kernel(x_ptr, BLOCK: tl.constexpr):  # type: ignore[no-untyped-def]
    """Adds 1 to one block of `x`, in place."""
    pointers = x_ptr + tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(pointers, tl.load(pointers) + 1)


def launch(x: torch.Tensor, **options: Any) -> None:
    """Launches the probe kernel, which adds 1 to each element of `x`."""
    increment_kernel[(len(x) // _BLOCK,)](x, _BLOCK, **options)


def compile_and_launch(x: torch.Tensor, **options: Any) -> None:
    """Launches the kernel for the first time, keeping its IR out of the user's --dump-ir folder."""
    with triton.knobs.compilation.scope():
        triton.knobs.compilation.dump_ir = False
        launch(x, **options)


def time_kernel(timer: GpuTimer, method: str) -> float:
    """Returns the kernel's fastest time in microseconds, which other work on the device disturbs least."""
    compile_and_launch(timer.flush_buffer)
    return min(timer.sample(method, functools.partial(launch, timer.flush_buffer), _RUNS, lambda: None))


def check_profiler(timer: GpuTimer) -> tuple[float, float | None]:
    """Returns the kernel's time from the profiler, and from events if those work. Raises TimerError if they differ."""
    for _ in range(_MAX_ATTEMPTS):
        profiled_us = time_kernel(timer, "profiler")
        try:
            events_us = time_kernel(timer, "events")
        except TimerError:
            return profiled_us, None
        if abs(profiled_us / events_us - 1) <= _TOLERANCE:
            return profiled_us, events_us
    raise TimerError(f"the profiler reads {profiled_us:,.0f} us for a kernel that takes {events_us:,.0f} us by events")


def select_profiler(timer: GpuTimer, *, required: bool) -> list[str]:
    """Switches the timer to the profiler if that passes the probe, and returns warnings for the user."""
    try:
        _, events_us = check_profiler(timer)
    except TimerError as error:
        if required:
            raise TunerError(f"cannot time with the profiler, since {error}: use --timer events") from error
        return [f"Timing with events, since {error}."]
    timer.method = "profiler"
    return [] if events_us else ["The profiler's times could not be checked, since events do not work on this device."]
