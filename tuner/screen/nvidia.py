"""Screens for NVIDIA GPUs, with the tools that Triton bundles."""

import functools
import re
import subprocess
import tempfile
from typing import Any

import triton
from triton.backends.compiler import GPUTarget

from tuner.measure.launches import compile_for
from tuner.screen.target import Usage
from tuner_kernels import Hardware

# The multiprocessors of a typical card, and the KiB of shared memory that a program may use.
_CARDS = {"80": (108, 163), "86": (84, 99), "89": (142, 99), "90": (132, 227), "100": (148, 227), "120": (170, 99)}


class Nvidia:
    archs = tuple(_CARDS)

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
