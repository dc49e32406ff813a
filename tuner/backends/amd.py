"""AMD GPUs: the offline target. They run through `nvidia.CudaDevice`, since ROCm's torch calls them `cuda`."""

import functools
import re
from typing import Any, ClassVar

import triton
from triton.backends.compiler import GPUTarget

from tuner.backends.base import Usage
from tuner.backends.triton_hooks import compile_for
from tuner_kernels import Hardware


class AmdTarget:
    """A `Target` that reads register counts from the metadata in the AMDGCN assembly."""

    archs: ClassVar[tuple[str, ...]] = ("gfx942",)

    def __init__(self, arch: str) -> None:
        self.hardware = self.card(arch)
        self.compiler = triton.__version__

    @staticmethod
    def card(arch: str) -> Hardware:
        return Hardware("hip", f"hip:{arch}", arch, cores=304, shared_bytes=64 * 1024, max_warps=16)

    def open(self) -> None:
        compile_for(GPUTarget("hip", self.hardware.arch, 64))

    def build(self, kernel: Any, launch: functools.partial[Any]) -> Usage:
        compiled = launch(warmup=True)
        assembly = compiled.asm["amdgcn"]
        counts = {name: int(count) for name, count in re.findall(r"\.(vgpr_\w*count):\s+(\d+)", assembly)}
        return Usage(
            compiled.metadata.shared, counts["vgpr_count"], 4 * counts["vgpr_spill_count"], "v_mfma" in assembly
        )
