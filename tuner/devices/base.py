"""What the tuner needs of a device."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from tuner_kernels import Hardware

Call = Callable[[], object]

TIMERS = ("profiler", "events")

# A run this short is mostly its cache wipe, and never nears the power limit.
LIGHT_US = 100


@dataclass(frozen=True)
class DeviceInfo:
    hardware: Hardware
    variant: str  # what tells apart devices of one name
    driver: str
    timer: str
    memory_bytes: int
    float64: bool
    target: Any  # Triton's GPUTarget, or None where nothing is compiled
    uid: str = ""  # the same for one device whatever a process calls it; empty where searches may share
    # Variables that are part of Triton's cache key, as the timing worker has them. The compile pool copies them.
    compile_environment: Mapping[str, str] = field(default_factory=dict)
    warnings: tuple[str, ...] = ()  # for the parent to show, since a worker's output is hidden


class Device(Protocol):
    """A device is made in the parent, and sent to the timing child, where `open` and the methods below it run."""

    label: str  # as --device takes it
    torch_device: str  # as the child sees it
    timing: str  # "device" or "interpreter"
    timer: str | None  # "profiler" or "events"; None leaves the choice to `open`

    def environment(self) -> dict[str, str]:
        """What a child's environment must hold before it imports torch or Triton."""

    def open(self) -> DeviceInfo: ...

    def synchronize(self) -> None: ...

    def time(self, call: Call, count: int, reset: Call) -> list[float]:
        """The microseconds that each of `count` runs takes from a cold cache. `reset` precedes every run, untimed."""

    def facts(self, kernel: Any) -> dict[str, Any]:
        """What a loaded kernel uses: "regs", "spills" in bytes, and any "options" that a table must pin."""

    def is_fault(self, error: BaseException) -> bool:
        """Whether the error leaves the device's context unusable."""
