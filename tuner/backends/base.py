"""The two interfaces that a vendor implements: `Device` runs and times kernels, and `Target` only compiles them."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any, ClassVar, Protocol

from tuner_db import KernelMetadata
from tuner_kernels import Hardware

Call = Callable[[], object]

TIMERS = ("profiler", "events")

# Timing a kernel this short is mostly the L2 flush before it, so the GPU never nears its power limit.
SHORT_KERNEL_US = 100


@dataclass(frozen=True)
class DeviceInfo:
    """What a worker learns when it opens a device, and sends back to the parent process."""

    hardware: Hardware
    variant: str  # tells apart devices that have the same name
    driver: str
    timer: str
    memory_bytes: int
    float64: bool
    target: Any  # Triton's GPUTarget, or None for the interpreter
    uid: str = ""  # identifies the physical device in every process; empty if searches may share the device
    # Environment variables in Triton's cache key. Compile workers must have the benchmark worker's values.
    compile_environment: Mapping[str, str] = field(default_factory=dict)
    warnings: tuple[str, ...] = ()  # the parent prints these, since a worker's output is hidden


class Device(Protocol):
    """A device that runs and times kernels.

    The parent process creates it and pickles it to a worker. `open`, and the methods below it, run only in the worker.
    """

    label: str  # as --device takes it
    torch_device: str  # as torch names it in the worker
    timing: str  # "device" or "interpreter"
    timer: str | None  # "profiler" or "events"; None lets `open` choose

    def __init__(self, index: int, timer: str | None = None) -> None: ...

    @staticmethod
    def count() -> int:
        """Returns how many devices of this kind torch sees."""

    def environment(self) -> dict[str, str]:
        """Returns the environment variables that a worker must set before it imports torch or Triton."""

    def open(self) -> DeviceInfo:
        """Makes this the current device, prepares its timer, and describes it."""

    def synchronize(self) -> None:
        """Waits until the device has finished all queued work."""

    def delay_queue(self) -> None:
        """Queues some milliseconds of other work, so that the launches queued meanwhile run back to back."""

    def time(self, call: Call, count: int, reset: Call) -> list[float]:
        """Returns the microseconds of `count` runs of `call`, each with a cold L2. `reset` runs untimed before each."""

    def kernel_metadata(self, kernel: Any) -> KernelMetadata:
        """Returns a loaded kernel's "regs", its "spills" in bytes, and any launch "options" that a table must pin."""

    def is_fault(self, error: BaseException) -> bool:
        """Returns whether the error left the device context unusable, so that the worker must be restarted."""


@dataclass(frozen=True)
class Usage:
    """The hardware resources that one compiled kernel uses."""

    shared: int  # bytes
    regs: int
    spills: int  # bytes
    matrix_unit: bool
    block_loads: bool | None = None  # whether the main loop uses Intel's 2D block loads


USAGE_FIELDS = tuple(each.name for each in fields(Usage))


class Target(Protocol):
    """Compiles kernels for a GPU architecture that need not be present.

    The parent process creates it and pickles it to each worker. `open` and `build` run only in the workers.
    """

    archs: ClassVar[tuple[str, ...]]  # what may follow the colon in --target
    hardware: Hardware
    compiler: str  # its name and version, which are stored with the results

    def __init__(self, arch: str) -> None: ...

    @staticmethod
    def card(arch: str) -> Hardware:
        """Returns the hardware facts of a typical card of the architecture."""

    def open(self) -> None:
        """Makes this process's Triton compile for the target."""

    def build(self, kernel: Any, launch: functools.partial[Any]) -> Usage:
        """Compiles one intercepted launch, and returns the resources that the kernel uses."""
