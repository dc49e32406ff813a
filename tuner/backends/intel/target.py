"""Compiles for an Intel GPU that is absent: Triton makes SPIR-V, and ocloc makes the native binary."""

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
from tuner_kernels.runtime import launch_options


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
_TOOLCHAIN_FIX = "run scripts/xpu-toolchain from the tuner's source, or point $TUNER_XPU_TOOLCHAIN at its folder"


def toolchain_folder() -> Path:
    """Returns the folder in which scripts/xpu-toolchain installs the offline toolchain."""
    cache = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(os.environ.get("TUNER_XPU_TOOLCHAIN") or Path(cache, "tuner", "xpu-toolchain")).absolute()


class IntelTarget:
    """A `Target` that compiles with Intel's Triton if that is installed, and otherwise with the offline toolchain."""

    archs: ClassVar[tuple[str, ...]] = tuple(_CARDS)

    def __init__(self, arch: str) -> None:
        self._card, self.hardware = _CARDS[arch], self.card(arch)
        folder, self._installed = toolchain_folder(), "intel" in backends
        self._python = folder / "venv" / "bin" / "python"
        self._ocloc = shutil.which(folder / "ocloc") or shutil.which("ocloc")
        offline = [path.name.split("-")[1] for path in folder.glob("venv/lib/*/site-packages/triton_xpu-*.dist-info")]
        if not (self._installed or offline):
            raise BadInput(
                f"Intel's Triton is not installed, and there is no offline toolchain in {folder}: {_TOOLCHAIN_FIX}"
            )
        if not self._ocloc:
            raise BadInput(f"Intel's ocloc is not on the PATH: install intel-ocloc, or {_TOOLCHAIN_FIX}")
        self._triton = triton.__version__ if self._installed else offline[0].removesuffix(".dist")
        ocloc_version = subprocess.run([self._ocloc, "--version"], capture_output=True, text=True).stdout.strip()
        # Naming ocloc keeps these results apart from a real card's, where the driver may make the native code.
        self.compiler = f"triton-xpu {self._triton}, ocloc {ocloc_version}"
        if self._card.ocloc_device != self._card.arch:
            # Results are stored by architecture, so the chip's name keeps two chips of one architecture apart.
            self.compiler += f" ({self._card.ocloc_device})"

    @staticmethod
    def card(arch: str) -> Hardware:
        card = _CARDS[arch]
        return Hardware("xpu", f"xpu:{arch}", card.arch, card.cores, 128 * 1024, 64, grf_modes=("128", "256"))

    def open(self) -> None:
        if self._installed:
            os.environ |= {"TRITON_INTEL_DEVICE_ARCH": self.hardware.arch, "TRITON_XPU_GEN_NATIVE_CODE": "0"}
        # Needed with the offline toolchain too, because a launcher may ask Triton for the current target.
        compile_for(GPUTarget("xpu", self._device_properties(), 32))

    def build(self, kernel: Any, launch: functools.partial[Any]) -> Usage:
        compiled = self.compile(kernel, launch)
        # Using Triton's own flags shows whether it understood the GRF mode.
        ze_info = _read_ze_info(self._run_ocloc(compiled.asm["spv"], compiled.metadata.build_flags))
        # A value that is zero or false is left out of the section.
        sizes = {name: int(size) for name, size in re.findall(r"\b(grf_count|spill_size):\s+(\d+)", ze_info)}
        return Usage(
            shared=compiled.metadata.shared,
            regs=sizes["grf_count"],
            spills=sizes.get("spill_size", 0),
            matrix_unit=bool(re.search(r"has_dpas:\s+true", ze_info)),
            block_loads=uses_block_loads(compiled.asm["llir"]),
        )

    def compile(self, kernel: Any, launch: functools.partial[Any]) -> Any:
        """Compiles a launch as far as SPIR-V. The result has Triton's `asm`, `metadata` and `src.signature`."""
        return launch(warmup=True) if self._installed else self._compile_offline(kernel, launch)

    def _device_properties(self) -> dict[str, Any]:
        """Returns the properties that Triton would query from a real card, under each Triton version's names."""
        features = ["subgroup_matrix_multiply_accumulate", "subgroup_matrix_multiply_accumulate_tensor_float32"]
        features += ("subgroup_2d_block_io", "2d_block_io", "bfloat16_conversion", "bfloat16_conversions", "fp64")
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
            **{f"has_{feature}": True for feature in features},
        }

    def _compile_offline(self, kernel: Any, launch: functools.partial[Any]) -> SimpleNamespace:
        module = kernel.fn.__module__
        if not (package := sys.modules.get(module.split(".")[0])):
            raise RuntimeError(f"the offline compiler cannot load {module}: screen it with Intel's Triton installed")
        keywords = {name: value for name, value in launch.keywords.items() if name not in ("grid", "warmup")}
        request = {
            "module": module,
            "file": kernel.fn.__code__.co_filename,
            "packages": {p.__name__: list(getattr(p, "__path__", ())) for p in (sys.modules["tuner_kernels"], package)},
            "kernel": kernel.fn.__name__,
            "args": _serialize_argument(launch.args[1:]),
            "kwargs": {
                name: _serialize_argument(value)
                for name, value in launch_options.to_triton(keywords, self._triton).items()
            },
            "target": self._device_properties(),
        }
        response = _offline_compiler(self._python).compile(request)
        if "error" in response:
            raise RuntimeError(f"{self.compiler} failed\n{response['error'][-1500:]}")
        metadata, source = SimpleNamespace(**response["metadata"]), SimpleNamespace(signature=response["signature"])
        return SimpleNamespace(asm=response["asm"], metadata=metadata, src=source)

    def _run_ocloc(self, spirv: bytes, flags: str) -> bytes:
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
    """A child process that runs offline_compiler.py. It is reused between kernels, and restarted after a crash."""

    def __init__(self, python: Path) -> None:
        # -I keeps this environment's Triton off the child's path.
        self._command = [str(python), "-I", str(Path(__file__).with_name("offline_compiler.py"))]
        self._log = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115 - lives as long as this process
        self._process: Any = None

    def compile(self, request: dict[str, Any]) -> dict[str, Any]:
        """Sends one request, and returns the compiled kernel or a dict with "error"."""
        self._log.truncate(0)
        self._log.seek(0)
        if self._process is None or self._process.poll() is not None:
            pipe = subprocess.PIPE
            self._process = subprocess.Popen(self._command, stdin=pipe, stdout=pipe, stderr=self._log)
        try:
            pickle.dump(request, self._process.stdin)
            self._process.stdin.flush()
            response = pickle.load(self._process.stdout)
        except (EOFError, BrokenPipeError):
            response = {"error": f"the compiler crashed with status {self._process.wait()}"}
        if "error" in response:
            # MLIR prints its diagnostics, but leaves them out of the exception.
            self._log.seek(0)
            response["error"] = self._log.read().decode(errors="replace") + response["error"]
        return response


_offline_compiler = functools.cache(_OfflineCompiler)


def _read_ze_info(binary: bytes) -> str:
    """Returns the YAML in which a native binary lists its resources. Raises if a symbol was left unresolved."""
    # Imported here, since a search does not need it.
    from elftools.elf.elffile import ELFFile

    elf: Any = ELFFile(io.BytesIO(binary))
    for symbol in elf.get_section_by_name(".symtab").iter_symbols():
        if symbol["st_shndx"] == "SHN_UNDEF" and symbol.name and not symbol.name.startswith("__INTEL_"):
            raise RuntimeError(f"ocloc is too old: it reported success and left {symbol.name} unresolved")
    return elf.get_section_by_name(".ze_info").data().decode()


def _serialize_argument(value: Any) -> Any:
    """Converts a kernel argument to plain data. For a tensor, compiling needs only its dtype and its alignment."""
    if isinstance(value, torch.Tensor):
        return {"tensor": str(value.dtype), "address": value.data_ptr()}
    if isinstance(value, triton.language.dtype):
        return {"dtype": value.name}
    if isinstance(value, tuple):
        return tuple(map(_serialize_argument, value))
    if value is None or isinstance(value, int | float | str):
        return value
    raise TypeError(f"the offline toolchain cannot take a {type(value).__name__} argument: install Intel's Triton")
