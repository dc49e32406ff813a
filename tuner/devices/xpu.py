"""Intel GPUs. docs/xpu.md says what of this has been verified, and how."""

import os
import re
from collections.abc import Sequence
from typing import Any

import torch
import triton
from torch.profiler import ProfilerActivity, profile, record_function

from tuner.devices.base import Call, DeviceInfo
from tuner.devices.timing import Stopwatch
from tuner_kernels.vendors import hardware_of

# Intel's cards reach full speed after 200 to 400 ms of work.
_WARM_S = 0.3
_PROFILE_ATTEMPTS = 3
_SPAN = "tuner_timed_call"
_LOST = re.compile(r"DEVICE_LOST|DEVICE_REQUIRES_RESET|0x70000001")


class Xpu:
    timing = "device"
    # The affinity mask leaves the child one card or tile.
    torch_device = "xpu:0"

    def __init__(self, index: int) -> None:
        self.label = f"xpu:{index}"
        # The index counts the devices that the user's own mask lets through.
        visible = [entry.strip() for entry in os.environ.get("ZE_AFFINITY_MASK", "").split(",") if entry.strip()]
        self._mask = visible[index] if index < len(visible) else str(index)

    @staticmethod
    def count() -> int:
        return torch.xpu.device_count() if torch.xpu.is_available() else 0

    def environment(self) -> dict[str, str]:
        return {
            "TRITON_INTERPRET": "0",
            "ZE_AFFINITY_MASK": self._mask,
            "ONEAPI_DEVICE_SELECTOR": "level_zero:gpu",
            # In any other mode the profiler can hang or read zero on PVC.
            "PTI_COLLECTION_MODE": "0",
        }

    def open(self) -> DeviceInfo:
        card = torch.xpu.get_device_properties(0)
        self._stopwatch = Stopwatch(torch.xpu, self.torch_device, card.last_level_cache_size, _WARM_S)
        self._profiles = self._profiler_works()
        return DeviceInfo(
            hardware=hardware_of(torch.device("xpu:0")),
            variant=f"device id {card.device_id:#06x}, {card.gpu_eu_count} EUs",
            driver=card.driver_version,
            timer="profiler" if self._profiles else "events",
            memory_bytes=card.total_memory,
            float64=card.has_fp64,
            target=triton.runtime.driver.active.get_current_target(),
        )

    def synchronize(self) -> None:
        torch.xpu.synchronize()

    def time(self, calls: Sequence[Call]) -> list[float]:
        # The two timers read differently, so one result never mixes them.
        if not self._profiles:
            return self._stopwatch.between_events(calls)
        self._stopwatch.warm(calls)
        times: dict[int, float] = {}
        for _ in range(_PROFILE_ATTEMPTS):
            missing = [index for index in range(len(calls)) if index not in times]
            samples = self._profile([calls[index] for index in missing])
            times |= {index: us for index, us in zip(missing, samples, strict=True) if us > 0}
            if len(times) == len(calls):
                self._stopwatch.mark_busy()
                return [times[index] for index in range(len(calls))]
        raise RuntimeError("the profiler keeps giving kernel times that are missing or not positive")

    def facts(self, kernel: Any) -> dict[str, Any]:
        # Spills are in bytes here. `n_regs` echoes the build flag, and is 0 where the driver's default of 128 held.
        return {"regs": kernel.n_regs or 128, "spills": kernel.n_spills}

    def is_fault(self, error: BaseException) -> bool:
        # Triton raises IntelGPUError for a build that failed too, which harms nothing.
        if _LOST.search(str(error)):
            return True
        try:
            torch.xpu.synchronize()
        except RuntimeError:
            return True
        return False

    def _profiler_works(self) -> bool:
        try:
            # The first profile of a process is slow and unreliable.
            self._profile([self._stopwatch.wipe_cache])
            return self._profile([self._stopwatch.wipe_cache])[0] > 0
        except (AssertionError, RuntimeError):
            return False

    def _profile(self, calls: Sequence[Call]) -> list[float]:
        """The summed duration of each call's kernels, or zero where the profiler lost one."""
        with profile(activities=[ProfilerActivity.CPU, ProfilerActivity.XPU]) as profiler:
            for index, call in enumerate(calls):
                self._stopwatch.wipe_cache()
                torch.xpu.synchronize()
                with record_function(f"{_SPAN}{index}"):
                    call()
            torch.xpu.synchronize()
        found: dict[str, list[float]] = {}
        for event in profiler.events() or ():
            found.setdefault(event.name, []).extend(_kernel_times(event) if event.name.startswith(_SPAN) else ())
        spans = [found.get(f"{_SPAN}{index}", []) for index in range(len(calls))]
        return [sum(span) if span and min(span) > 0 else 0.0 for span in spans]


def _kernel_times(event: Any) -> list[float]:
    return [kernel.duration for kernel in event.kernels] + [us for c in event.cpu_children for us in _kernel_times(c)]
