"""NVIDIA GPUs: the device and the offline target."""

import contextlib
import functools
import re
import subprocess
import tempfile
import threading
from pathlib import Path
from typing import Any, ClassVar

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.cache import triton_key

from tuner.backends import probe
from tuner.backends.base import Call, DeviceInfo, Usage
from tuner.backends.gpu_timer import GpuTimer
from tuner.backends.triton_hooks import compile_for
from tuner_db import KernelMetadata
from tuner_kernels import Hardware
from tuner_kernels.backends import hardware_of

_WARMUP_S = 0.025
# By compute capability: a typical card's SM count, and the KiB of shared memory that one program may use.
_CARDS = {"80": (108, 163), "86": (84, 99), "89": (142, 99), "90": (132, 227), "100": (148, 227), "120": (170, 99)}


class CudaDevice:
    """A `Device` for a GPU that torch calls `cuda`: NVIDIA's, or AMD's under ROCm. It times with events by default."""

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
        # The first launch needs this hash of Triton's own files, which takes a second.
        threading.Thread(target=triton_key, daemon=True).start()
        device = torch.device(self.torch_device)
        torch.cuda.set_device(device)
        card, hardware = torch.cuda.get_device_properties(device), hardware_of(device)
        self.gpu_timer = GpuTimer("cuda", self.torch_device, card.L2_cache_size, _WARMUP_S)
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

    def delay_queue(self) -> None:
        self.gpu_timer.delay_queue()

    def time(self, call: Call, count: int, reset: Call) -> list[float]:
        return self.gpu_timer.time(call, count, reset)

    def kernel_metadata(self, kernel: Any) -> KernelMetadata:
        # Triton counts spills in 32-bit words.
        return {"regs": kernel.n_regs, "spills": 4 * kernel.n_spills}

    def is_fault(self, error: BaseException) -> bool:
        # A CUDA fault is sticky: every later call on the context fails too.
        try:
            torch.cuda.synchronize()
        except RuntimeError:
            return True
        return False


def load_driver() -> None:
    """Initialises CUDA and builds Triton's C module for it, if there is such a GPU. That creates no context on any."""
    # Opening the device meets the same error, and reports it.
    with contextlib.suppress(Exception):
        if torch.cuda.is_available():
            _ = triton.runtime.driver.active


def _driver_version() -> str:
    if torch.version.hip:
        return f"ROCm {torch.version.hip}"
    for source in ("/proc/driver/nvidia/version", "/proc/self/maps"):
        text = Path(source).read_text() if Path(source).exists() else ""
        if found := re.search(r"(?:Kernel Module.*?\s|libcuda\.so\.)(\d{3,}\.[\d.]+)", text):
            return found[1]
    return f"CUDA {torch.version.cuda}"


class NvidiaTarget:
    """A `Target` that reads registers and spills from the cubin, with the cuobjdump that Triton bundles."""

    archs: ClassVar[tuple[str, ...]] = tuple(_CARDS)

    def __init__(self, arch: str) -> None:
        self.hardware = self.card(arch)
        self.compiler = triton.__version__

    @staticmethod
    def card(arch: str) -> Hardware:
        cores, shared_kib = _CARDS[arch]
        return Hardware("cuda", f"cuda:{arch}", arch, cores, shared_kib * 1024, 32, descriptors=int(arch) >= 90)

    def open(self) -> None:
        compile_for(GPUTarget("cuda", int(self.hardware.arch), 32))

    def build(self, kernel: Any, launch: functools.partial[Any]) -> Usage:
        compiled = launch(warmup=True)
        with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
            cubin.write(compiled.asm["cubin"])
            cubin.flush()
            command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", cubin.name]
            ((regs, stack),) = re.findall(r"REG:(\d+) STACK:(\d+)", subprocess.check_output(command, text=True))
        matrix_unit = re.search(r"\b(mma\.sync|wgmma\.mma_async|tcgen05\.mma)", compiled.asm["ptx"])
        return Usage(compiled.metadata.shared, int(regs), int(stack), bool(matrix_unit))
