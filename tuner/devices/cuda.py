"""NVIDIA GPUs, and AMD's under ROCm's torch."""

import re
from pathlib import Path
from typing import Any

import torch
import triton

from tuner.devices import probe
from tuner.devices.base import Call, DeviceInfo
from tuner.devices.timing import GpuTimer
from tuner_kernels.vendors import hardware_of

_WARM_S = 0.025


class Cuda:
    timing = "device"

    def __init__(self, index: int, timer: str | None = None) -> None:
        self.label = self.torch_device = f"cuda:{index}"
        self.timer = timer

    @staticmethod
    def count() -> int:
        return torch.cuda.device_count() if torch.cuda.is_available() else 0

    def environment(self) -> dict[str, str]:
        return {"TRITON_INTERPRET": "0"}

    def open(self) -> DeviceInfo:
        device = torch.device(self.torch_device)
        torch.cuda.set_device(device)
        card, hardware = torch.cuda.get_device_properties(device), hardware_of(device)
        self.gpu_timer = GpuTimer("cuda", self.torch_device, card.L2_cache_size, _WARM_S)
        warnings = probe.select_profiler(self.gpu_timer, required=True) if self.timer == "profiler" else []
        return DeviceInfo(
            hardware=hardware,
            variant=f"{hardware.backend}:{hardware.arch}, {hardware.cores} multiprocessors",
            driver=_driver_version(),
            timer=self.gpu_timer.method,
            memory_bytes=card.total_memory,
            float64=True,
            target=triton.runtime.driver.active.get_current_target(),
            uid=str(card.uuid),
            warnings=tuple(warnings),
        )

    def synchronize(self) -> None:
        torch.cuda.synchronize()

    def time(self, call: Call, count: int, reset: Call) -> list[float]:
        return self.gpu_timer.time(call, count, reset)

    def facts(self, kernel: Any) -> dict[str, Any]:
        # Triton counts spills in 32-bit words.
        return {"regs": kernel.n_regs, "spills": 4 * kernel.n_spills}

    def is_fault(self, error: BaseException) -> bool:
        # A fault is sticky: every later call fails with it.
        try:
            torch.cuda.synchronize()
        except RuntimeError:
            return True
        return False


def _driver_version() -> str:
    if torch.version.hip:
        return f"ROCm {torch.version.hip}"
    for source in ("/proc/driver/nvidia/version", "/proc/self/maps"):
        text = Path(source).read_text() if Path(source).exists() else ""
        if found := re.search(r"(?:Kernel Module.*?\s|libcuda\.so\.)(\d{3,}\.[\d.]+)", text):
            return found[1]
    return f"CUDA {torch.version.cuda}"
