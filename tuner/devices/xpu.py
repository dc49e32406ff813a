"""Intel GPUs. docs/xpu.md says what of this has been verified, and how."""

import os
import re
from typing import Any

import torch
import triton
from torch.profiler import ProfilerActivity, profile, record_function

from tuner.devices.base import Call, DeviceInfo
from tuner.devices.timing import Stopwatch
from tuner.errors import with_causes
from tuner_kernels.vendors import hardware_of

# Intel's cards reach full speed after 200 to 400 ms of work.
_WARM_S = 0.3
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
        # Older releases of torch do not say.
        cache_bytes = getattr(card, "last_level_cache_size", 0)
        self._stopwatch = Stopwatch(torch.xpu, self.torch_device, cache_bytes, _WARM_S)
        self._profiles = self._profiler_works()
        return DeviceInfo(
            hardware=hardware_of(torch.device("xpu:0")),
            variant=f"device id {card.device_id:#06x}, {card.gpu_eu_count} EUs",
            driver=card.driver_version,
            timer="profiler" if self._profiles else "events",
            memory_bytes=card.total_memory,
            float64=card.has_fp64,
            target=triton.runtime.driver.active.get_current_target(),
            uid=str(getattr(card, "uuid", f"xpu-{self._mask}")),
        )

    def synchronize(self) -> None:
        torch.xpu.synchronize()

    def time(self, call: Call, count: int, reset: Call) -> list[float]:
        # The two timers read differently, so one result never mixes them.
        timer = self._profile if self._profiles else self._stopwatch.between_events
        return self._stopwatch.sample(timer, call, count, reset)

    def facts(self, kernel: Any) -> dict[str, Any]:
        # Spills are in bytes here. `n_regs` echoes the build flag, and is 0 where the driver's default of 128 held.
        regs = kernel.n_regs or 128
        return {"regs": regs, "spills": kernel.n_spills, "options": {"grf_mode": str(regs)}}

    def is_fault(self, error: BaseException) -> bool:
        # Triton raises IntelGPUError for a build that failed too, which harms nothing.
        if _LOST.search(with_causes(error)):
            return True
        try:
            torch.xpu.synchronize()
        except RuntimeError:
            return True
        return False

    def _profiler_works(self) -> bool:
        try:
            # The first profile of a process is slow and unreliable.
            profiles = [self._profile(self._stopwatch.wipe_cache, 1, lambda: None) for _ in range(2)]
        except (AssertionError, RuntimeError):
            return False
        return any(us > 0 for us in profiles[-1])

    def _profile(self, call: Call, count: int, reset: Call) -> list[float]:
        """The summed duration of each run's kernels. Runs of which the profiler lost a record are left out."""
        with profile(activities=[ProfilerActivity.CPU, ProfilerActivity.XPU]) as profiler:
            for _ in range(count):
                reset()
                self._stopwatch.wipe_cache()
                torch.xpu.synchronize()
                with record_function(_SPAN):
                    call()
            torch.xpu.synchronize()
        runs = [_kernel_times(event) for event in profiler.events() or () if event.name == _SPAN]
        whole = max(map(len, runs), default=0)
        return [sum(run) for run in runs if len(run) == whole and min(run, default=0) > 0]


def _kernel_times(event: Any) -> list[float]:
    return [kernel.duration for kernel in event.kernels] + [us for c in event.cpu_children for us in _kernel_times(c)]
