"""Screens for Intel GPUs: a Triton makes SPIR-V, and ocloc makes the native binary that the figures are read from."""

import functools
import io
import os
import pickle
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace
from typing import Any, ClassVar, NamedTuple

import torch
import triton
from triton.backends import backends
from triton.backends.compiler import GPUTarget

from tuner.backends.base import Usage
from tuner.backends.intel.block_loads import uses_block_loads
from tuner.backends.triton_hooks import compile_for
from tuner.errors import BadInput
from tuner_kernels import Hardware
from tuner_kernels.vendors import grf


class _Card(NamedTuple):
    arch: str
    device_id: int
    cores: int
    ocloc_device: str


_CARDS = {
    "pvc": _Card("pvc", 0x0BDA, 56, "pvc"),  # Data Center GPU Max 1100
    "bmg": _Card("bmg", 0xE20B, 20, "bmg"),  # Arc B580
    "b60": _Card("bmg", 0xE211, 20, "bmg"),  # Arc Pro B60
    "b70": _Card("bmg", 0xE223, 32, "bmg-g31"),  # Arc Pro B70
}
_SET_UP = "run scripts/xpu-toolchain from the tuner's source, or point $TUNER_XPU_TOOLCHAIN at its folder"


def toolchain_folder() -> Path:
    cache = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(os.environ.get("TUNER_XPU_TOOLCHAIN") or Path(cache, "tuner", "xpu-toolchain")).absolute()


class IntelTarget:
    archs: ClassVar[tuple[str, ...]] = tuple(_CARDS)

    def __init__(self, arch: str) -> None:
        self._card, self.hardware = _CARDS[arch], self.card(arch)
        folder, self._installed = toolchain_folder(), "intel" in backends
        self._python = folder / "venv" / "bin" / "python"
        self._ocloc = shutil.which(folder / "ocloc") or shutil.which("ocloc")
        offline = [path.name.split("-")[1] for path in folder.glob("venv/lib/*/site-packages/triton_xpu-*.dist-info")]
        if not (self._installed or offline):
            raise BadInput(f"Intel's Triton is not installed, and there is no offline toolchain in {folder}: {_SET_UP}")
        if not self._ocloc:
            raise BadInput(f"Intel's ocloc is not on the PATH: install intel-ocloc, or {_SET_UP}")
        self._triton = triton.__version__ if self._installed else offline[0].removesuffix(".dist")
        ocloc_version = subprocess.run([self._ocloc, "--version"], capture_output=True, text=True).stdout.strip()
        # Never just Triton's version: on a card it is the driver, and not this ocloc, that makes the native code.
        self.compiler = f"triton-xpu {self._triton}, ocloc {ocloc_version}"
        if self._card.ocloc_device != self._card.arch:
            # Figures are stored by architecture, and this keeps those of its chips apart.
            self.compiler += f" ({self._card.ocloc_device})"

    @staticmethod
    def card(arch: str) -> Hardware:
        card = _CARDS[arch]
        return Hardware("xpu", f"xpu:{arch}", card.arch, card.cores, 128 * 1024, 64, grf_modes=("128", "256"))

    def open(self) -> None:
        if self._installed:
            os.environ |= {"TRITON_INTEL_DEVICE_ARCH": self.hardware.arch, "TRITON_XPU_GEN_NATIVE_CODE": "0"}
        # Offline too, because a launch may ask which target it is for.
        compile_for(GPUTarget("xpu", self._description(), 32))

    def build(self, kernel: Any, launch: functools.partial[Any]) -> Usage:
        compiled = self.compile(kernel, launch)
        # The flags are Triton's own, so the figures show whether it understood the GRF mode.
        notes = _notes(self._native(compiled.asm["spv"], compiled.metadata.build_flags))
        # A value that is zero or false is left out of the notes.
        sizes = {name: int(size) for name, size in re.findall(r"\b(grf_count|spill_size):\s+(\d+)", notes)}
        return Usage(
            shared=compiled.metadata.shared,
            regs=sizes["grf_count"],
            spills=sizes.get("spill_size", 0),
            matrix_unit=bool(re.search(r"has_dpas:\s+true", notes)),
            block_loads=uses_block_loads(compiled.asm["llir"]),
        )

    def compile(self, kernel: Any, launch: functools.partial[Any]) -> Any:
        """Compiles a launch as far as SPIR-V. The result has the `asm`, `metadata` and `src.signature` of Triton's."""
        return launch(warmup=True) if self._installed else self._compile_offline(kernel, launch)

    def _description(self) -> dict[str, Any]:
        """What the backend would have asked of a card. Versions name the same abilities differently."""
        abilities = ["subgroup_matrix_multiply_accumulate", "subgroup_matrix_multiply_accumulate_tensor_float32"]
        abilities += ("subgroup_2d_block_io", "2d_block_io", "bfloat16_conversion", "bfloat16_conversions", "fp64")
        return {
            "name": self.hardware.name,
            "arch": self.hardware.arch,
            "device_id": self._card.device_id,
            # The first driver that is not treated as a long-term-support one, which gets different code.
            "driver_version": "1.6.35096+9",
            "sub_group_sizes": [16, 32],
            "max_work_group_size": 1024,
            "max_num_sub_groups": self.hardware.max_warps,
            "core_clock_rate": 0,
            "__intel_already_queried_extensions__": True,
            **{f"has_{ability}": True for ability in abilities},
        }

    def _compile_offline(self, kernel: Any, launch: functools.partial[Any]) -> SimpleNamespace:
        module = kernel.fn.__module__
        package = sys.modules[module.split(".")[0]]
        keywords = {name: value for name, value in launch.keywords.items() if name not in ("grid", "warmup")}
        request = {
            "module": module,
            "file": kernel.fn.__code__.co_filename,
            "packages": {p.__name__: list(getattr(p, "__path__", ())) for p in (sys.modules["tuner_kernels"], package)},
            "kernel": kernel.fn.__name__,
            "args": _captured(launch.args[1:]),
            "kwargs": {name: _captured(value) for name, value in grf.spelled(keywords, self._triton).items()},
            "target": self._description(),
        }
        answer = _offline_compiler(self._python).ask(request)
        if "error" in answer:
            raise RuntimeError(f"{self.compiler} failed\n{answer['error'][-1500:]}")
        metadata, source = SimpleNamespace(**answer["metadata"]), SimpleNamespace(signature=answer["signature"])
        return SimpleNamespace(asm=answer["asm"], metadata=metadata, src=source)

    def _native(self, spirv: bytes, flags: str) -> bytes:
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "kernel.spv").write_bytes(spirv)
            command = [str(self._ocloc), "compile", "-spirv_input", "-file", "kernel.spv", "-options", flags]
            command += ["-device", self._card.ocloc_device]
            command += ["--format", "zebin", "-output", "native", "-output_no_suffix"]
            done = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")
            binaries = list(Path(folder).glob("native*"))
            if done.returncode or not binaries:
                raise RuntimeError(f"ocloc failed\n{(done.stdout + done.stderr)[-1500:]}")
            return binaries[0].read_bytes()


class _OfflineCompiler:
    """A process that runs offline_compiler.py. It stays for the next kernel, and is replaced if it crashes."""

    def __init__(self, python: Path) -> None:
        # Isolated, so that this environment's Triton stays out of its way.
        self._command = [str(python), "-I", str(Path(__file__).with_name("offline_compiler.py"))]
        self._log = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115 - lives as long as this process
        self._process: Any = None

    def ask(self, request: dict[str, Any]) -> dict[str, Any]:
        self._log.truncate(0)
        self._log.seek(0)
        if self._process is None or self._process.poll() is not None:
            pipe = subprocess.PIPE
            self._process = subprocess.Popen(self._command, stdin=pipe, stdout=pipe, stderr=self._log)
        try:
            pickle.dump(request, self._process.stdin)
            self._process.stdin.flush()
            answer = pickle.load(self._process.stdout)
        except (EOFError, BrokenPipeError):
            answer = {"error": f"the compiler crashed with status {self._process.wait()}"}
        if "error" in answer:
            # MLIR prints its diagnostics, and raises an error that has none of them.
            self._log.seek(0)
            answer["error"] = self._log.read().decode(errors="replace") + answer["error"]
        return answer


_offline_compiler = functools.cache(_OfflineCompiler)


def _notes(binary: bytes) -> str:
    # Imported here, since a search does not need it.
    from elftools.elf.elffile import ELFFile

    elf: Any = ELFFile(io.BytesIO(binary))
    for symbol in elf.get_section_by_name(".symtab").iter_symbols():
        if symbol["st_shndx"] == "SHN_UNDEF" and symbol.name and not symbol.name.startswith("__INTEL_"):
            raise RuntimeError(f"ocloc is too old: it reported success and left {symbol.name} unresolved")
    return elf.get_section_by_name(".ze_info").data().decode()


def _captured(value: Any) -> Any:
    """An argument as plain data. Of a tensor, compiling needs only the dtype and the alignment."""
    if isinstance(value, torch.Tensor):
        return {"tensor": str(value.dtype), "address": value.data_ptr()}
    if isinstance(value, triton.language.dtype):
        return {"dtype": value.name}
    if isinstance(value, tuple):
        return tuple(map(_captured, value))
    if value is None or isinstance(value, int | float | str):
        return value
    raise TypeError(f"the offline toolchain cannot take a {type(value).__name__} argument: install Intel's Triton")
