"""The parts of the stages that run in child processes, where a broken driver cannot crash or hang the doctor."""

from pathlib import Path

import torch
import triton

import tuner_kernels
from tuner import api, backends, results
from tuner.backends import probe
from tuner.backends.base import Device
from tuner.backends.intel.device import XpuDevice
from tuner.backends.nvidia import CudaDevice
from tuner.errors import TunerError
from tuner_kernels.backends import hardware_of


class DeviceChecks:
    """The checks that use the device directly. Each returns a line that describes what it found, or raises."""

    def __init__(self, device: Device) -> None:
        self._device = device

    def driver(self) -> str:
        """Computes a sum with torch on the device."""
        if self._device.timing == "interpreter":
            return "Triton's interpreter. If you expected a GPU, name it with --device xpu or --device cuda"
        device = self._select()
        if (total := torch.ones(1024, device=device).sum().item()) != 1024:
            raise TunerError(f"torch summed 1024 ones to {total}")
        return f"torch runs on {getattr(torch, device.type).get_device_name(device)}"

    def headers(self) -> str:
        """Makes Triton build its driver module."""
        self._select()
        # Triton builds its driver module on first use, and the doctor's cache starts empty.
        driver = triton.runtime.driver.active
        driver.utils.get_device_properties(driver.get_current_device())
        card = hardware_of(torch.device(self._device.label))
        return f"Triton built its driver module, and sees {card.backend}:{card.arch} with {card.cores} cores"

    def ocloc(self) -> str:
        """Builds a kernel with ocloc, and runs it."""
        assert isinstance(self._device, XpuDevice)
        self._select()
        self._device.check_ocloc()
        return "a kernel that ocloc built loads and runs"

    def timer(self, method: str) -> str:
        """Times the probe kernel. The profiler's time is compared with that of events."""
        device = backends.with_timer(self._device, "events")
        assert isinstance(device, CudaDevice | XpuDevice)
        info = device.open()
        if method == "events":
            found = f"{probe.time_kernel(device.gpu_timer, method):,.1f} us for a Triton kernel"
        else:
            us, events_us = probe.check_profiler(device.gpu_timer)
            found = f"{us:,.1f} us for a Triton kernel" + (
                f", {us / events_us - 1:+.1%} on events" if events_us else ""
            )
        return f"{found} ({info.variant}, driver {info.driver})"

    def lookup(self, table: str, size: int) -> str:
        """Runs `fused_gemm` with the exported table, and compares the result with torch's."""
        tuner_kernels.use_table(table)
        a, b = torch.randn(2, size, size, dtype=torch.float16, device=self._select())
        product = tuner_kernels.fused_gemm(a, b.T)
        if (served := tuner_kernels.stats())["exact"] != 1:
            raise TunerError(f"the op did not run the exported row: {served}")
        torch.testing.assert_close(product.cpu().float(), a.cpu().float() @ b.cpu().float().T, rtol=0.01, atol=0.01)
        return "fused_gemm ran the exported row, and matches torch"

    def _select(self) -> torch.device:
        device = torch.device(self._device.torch_device)
        if device.index is not None:
            torch.accelerator.set_device_index(device.index)
        return device


class HostChecks:
    """Does what a command's main process does. The child's environment names the database and Triton's cache."""

    def choose_device(self, text: str) -> Device:
        """Returns the device that --device names. Counting devices starts their driver."""
        return backends.choose_device(text)

    def search(self, kernel: str, shape: str, device: str, timer: str | None) -> None:
        """Searches two configs, and raises unless one is correct."""
        if error := results.search_error(api.search(kernel, [shape], device=device, timer=timer, trials=2)):
            raise TunerError(error)

    def export(self, table: Path, device: str) -> None:
        """Exports the search's result, and raises unless its row was checked on the device."""
        if api.export(table, device=device, allow_interpreter=True).unchecked:
            raise TunerError("the row was not checked on nearby shapes")
