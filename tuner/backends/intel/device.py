"""Runs and times kernels on an Intel GPU. It has not run on one: docs/xpu.md says what has been checked instead."""

import os
import re
import shutil
from typing import Any

import torch
import triton

from tuner.backends import probe
from tuner.backends.base import Call, DeviceInfo
from tuner.backends.gpu_timer import GpuTimer
from tuner.errors import TunerError, describe_error, describe_with_causes
from tuner_db import KernelMetadata, summarize_error
from tuner_kernels.backends import hardware_of

# With this on, Triton runs ocloc as it compiles. Otherwise the driver makes native code at load, one kernel at a time.
_NATIVE_CODE = "TRITON_XPU_GEN_NATIVE_CODE"
# Intel's cards reach full speed after 200 to 400 ms of work.
_WARMUP_S = 0.3
_DEVICE_LOST = re.compile(r"DEVICE_LOST|DEVICE_REQUIRES_RESET|0x70000001")
_GRF_FLAG = re.compile(r"-cl-intel-(\d+)-GRF-per-thread")


class XpuDevice:
    """A `Device` for one Intel card or tile. It times with the profiler by default.

    Workers inherit ZE_AFFINITY_MASK and ONEAPI_DEVICE_SELECTOR unchanged, so `index` means the same device in them.
    """

    timing = "device"

    def __init__(self, index: int, timer: str | None = None) -> None:
        self.label = self.torch_device = f"xpu:{index}"
        self.timer, self._index = timer, index

    @staticmethod
    def count() -> int:
        if not torch.xpu.is_available():
            return 0
        # Before it is initialised, torch 2.13 counts devices without regard to ONEAPI_DEVICE_SELECTOR.
        torch.xpu.init()
        return torch.xpu.device_count()

    def environment(self) -> dict[str, str]:
        # In any other mode the profiler can hang or read zero on PVC.
        return {"TRITON_INTERPRET": "0", "PTI_COLLECTION_MODE": os.environ.get("PTI_COLLECTION_MODE", "0")}

    def open(self) -> DeviceInfo:
        torch.xpu.set_device(self._index)
        card = torch.xpu.get_device_properties(self._index)
        target = triton.runtime.driver.active.get_current_target()
        # Older releases of torch lack this property.
        cache_bytes = getattr(card, "last_level_cache_size", 0)
        self.gpu_timer = GpuTimer("xpu", self.torch_device, cache_bytes, _WARMUP_S)
        warnings = self._enable_native_builds()
        if self.timer != "events":
            warnings += probe.select_profiler(self.gpu_timer, required=self.timer == "profiler")
        return DeviceInfo(
            hardware=hardware_of(torch.device(self.label)),
            variant=f"device id {card.device_id:#06x}, {card.gpu_eu_count} EUs",
            driver=card.driver_version,
            timer=self.gpu_timer.method,
            memory_bytes=card.total_memory,
            float64=card.has_fp64,
            target=target,
            uid=str(card.uuid),
            compile_environment={_NATIVE_CODE: os.environ[_NATIVE_CODE]},
            warnings=tuple(warnings),
        )

    def synchronize(self) -> None:
        torch.xpu.synchronize()

    def delay_queue(self) -> None:
        self.gpu_timer.delay_queue()

    def time(self, call: Call, count: int, reset: Call) -> list[float]:
        return self.gpu_timer.time(call, count, reset)

    def kernel_metadata(self, kernel: Any) -> KernelMetadata:
        # `n_regs` only echoes the build flag, and up to Triton 3.8 is 0 for 512. With no flag the driver uses 128.
        flag = _GRF_FLAG.search(kernel.metadata.build_flags)
        regs = int(flag[1]) if flag else kernel.n_regs or 128
        # Unlike NVIDIA's backend, Intel's counts spills in bytes.
        return {"regs": regs, "spills": kernel.n_spills, "options": {"grf_mode": str(regs)}}

    def is_fault(self, error: BaseException) -> bool:
        # Triton raises IntelGPUError for a failed build too, which leaves the device usable.
        if _DEVICE_LOST.search(describe_with_causes(error)):
            return True
        try:
            torch.xpu.synchronize()
        except RuntimeError:
            return True
        return False

    def check_ocloc(self) -> None:
        """Builds a kernel with ocloc and runs it. One too old for the card fails here, and not on every config."""
        if not shutil.which("ocloc"):
            raise TunerError("ocloc is not on the PATH")
        try:
            x = torch.zeros(4096, dtype=torch.int32, device=self.torch_device)
            probe.compile_and_launch(x, generate_native_code=True)
            torch.xpu.synchronize()
        except Exception as error:
            raise TunerError(
                f"ocloc cannot build for this device ({summarize_error(describe_error(error))})"
            ) from error

    def _enable_native_builds(self) -> list[str]:
        """Turns native builds on if ocloc works and the user has not turned them off. Returns warnings."""
        if native_builds_disabled():
            return []
        try:
            self.check_ocloc()
        except TunerError as error:
            os.environ[_NATIVE_CODE] = "0"
            return [f"Native code is built one config at a time, since {error}. `tuner doctor` says how to fix that."]
        os.environ[_NATIVE_CODE] = "1"
        return []


def native_builds_disabled() -> bool:
    """Returns whether TRITON_XPU_GEN_NATIVE_CODE is set to turn off ocloc builds."""
    return os.environ.get(_NATIVE_CODE, "1").lower() not in ("1", "true", "on", "yes", "y")
