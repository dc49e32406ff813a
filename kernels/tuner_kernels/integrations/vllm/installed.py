"""Finds the installed vLLM, and calls the functions of its fused MoE file.

vLLM is not imported. Its import is slow and opens the GPU, which a compile worker must not do, and without a GPU it
turns Triton off. Its functions run from its source instead, with a platform that describes the compile target.
"""

import functools
import hashlib
import importlib.util
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import triton
import triton.language as tl

from tuner_kernels.common.math import INTERPRETED
from tuner_kernels.integrations.vllm.source import LazyPackage
from tuner_kernels.template import Config, Shape

SCALE_BLOCK = [128, 128]

_MOE = "vllm.model_executor.layers.fused_moe"
_MOE_FOLDER = Path(*_MOE.split(".")[1:])
_NEEDED = ("invoke_fused_moe_triton_kernel", "_prepare_expert_assignment", "try_get_optimal_moe_config")


@dataclass(frozen=True)
class Platform:
    """Answers what vLLM's launcher and config loader ask of `current_platform`, without opening a device."""

    backend: str
    capability: int = 0  # of an NVIDIA GPU, such as 90
    name: str = ""

    def is_cuda(self) -> bool:
        return self.backend == "cuda"

    def is_xpu(self) -> bool:
        return self.backend == "xpu"

    def is_rocm(self) -> bool:
        return self.backend == "hip"

    def is_device_capability(self, capability: int) -> bool:
        return self.capability == capability

    def is_device_capability_family(self, capability: int) -> bool:
        return self.capability // 10 == capability // 10

    def has_device_capability(self, capability: int) -> bool:
        return self.capability >= capability

    def is_integrated_gpu(self, index: int = 0) -> bool:
        return False

    def get_device_name(self, index: int = 0) -> str:
        return self.name


class _Silent:
    """A logger that drops vLLM's messages, which would be repeated by every worker and for every config."""

    def __init__(self, name: str) -> None:
        pass

    def __getattr__(self, method: str) -> Any:
        return lambda *args, **kwargs: None


@functools.cache
def folder() -> Path:
    """Return the installed vLLM's folder. Raise ImportError if there is none whose MoE kernel can be launched."""
    spec = importlib.util.find_spec("vllm")
    if not (spec and spec.origin):
        raise ImportError("vllm-moe needs vLLM, which is not installed: install it, or put its source on PYTHONPATH")
    path = Path(spec.origin).parent
    file = path / _MOE_FOLDER / "fused_moe.py"
    text = file.read_text(encoding="utf-8") if file.is_file() else ""
    if missing := [name for name in _NEEDED if f"def {name}(" not in text]:
        raise ImportError(f"vllm-moe cannot use the vLLM in {path}, which lacks {missing[0]}: install 0.24 or later")
    return path


def version() -> str:
    """Return a hash of what decides the kernel that vLLM launches: its source, and its switch for descriptors."""
    sources = b"".join((folder() / _MOE_FOLDER / name).read_bytes() for name in ("fused_moe.py", "utils.py"))
    return hashlib.sha256(sources + os.environ.get("VLLM_TRITON_USE_TD", "").encode()).hexdigest()[:12]


def fused_moe(platform: Platform, tuned_folder: str | None = None) -> Any:
    """Return vLLM's `fused_moe` module, as it behaves on that platform and with that VLLM_TUNED_CONFIG_FOLDER."""
    return _package(folder(), platform, tuned_folder).module(f"{_MOE}.fused_moe")


def target_platform() -> Platform:
    """Return the platform that Triton now compiles for."""
    return Platform("cpu") if INTERPRETED else _platform_of(triton.runtime.driver.active.get_current_device())


def chosen_config(shape: Shape, backend: str, device_name: str, tuned_folder: str | None = None) -> Config:
    """Return the config that vLLM would run: from the folder, from the files that it ships, or from its heuristic."""
    experts, h, i = shape["experts"], shape["h"], shape["i"]
    config = fused_moe(Platform(backend, name=device_name), tuned_folder).try_get_optimal_moe_config(
        (experts, 2 * i, h),
        (experts, h, i),
        shape["top_k"],
        "fp8_w8a8" if shape["dtype"] == "fp8" else None,
        shape["tokens"],
        block_shape=SCALE_BLOCK if shape["scales"] == "block" else None,
    )
    # The launcher sets SPLIT_K itself.
    return {name: value for name, value in config.items() if name != "SPLIT_K"}


@functools.cache
def _package(path: Path, platform: Platform, tuned_folder: str | None) -> LazyPackage:
    replaced: dict[str, dict[str, Any]] = {
        "vllm.platforms": {"current_platform": platform},
        "vllm.triton_utils": {"triton": triton, "tl": tl},
        "vllm.logger": {"init_logger": _Silent},
        # These are not read from the environment, where they would change what counts as vLLM's own config.
        "vllm.envs": {"VLLM_TUNED_CONFIG_FOLDER": tuned_folder, "VLLM_BATCH_INVARIANT": False},
        # The sort is one of vLLM's compiled ops. It returns None here, which tells the caller to use the template's.
        f"{_MOE}.moe_align_block_size": {"moe_align_block_size": lambda *args, **kwargs: None},
    }
    return LazyPackage(path, replaced)


@functools.cache
def _platform_of(device: object) -> Platform:
    target = triton.runtime.driver.active.get_current_target()
    return Platform(target.backend, target.arch if target.backend == "cuda" else 0)
