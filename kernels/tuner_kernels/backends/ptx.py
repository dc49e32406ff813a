"""The host's half of jit/ptx.py."""

import functools

import triton

from tuner_kernels.jit.math import INTERPRETED
from tuner_kernels.template import Config


def capability() -> int:
    """Of the NVIDIA GPU that kernels now compile for, or 0. A compile worker's tensors do not say which that is."""
    return 0 if INTERPRETED else _capability(triton.runtime.driver.active.get_current_device())


def early_start(sm: int) -> dict[str, bool]:
    """The options of a launch that may overlap the kernel before it."""
    return {"launch_pdl": True} if sm >= 90 else {}


def bands(config: Config, dtype: str, arch: str) -> int:
    """Of a GEMM's tile. ptxas serialises Hopper's fp8 products where one covers over 16 rows for each warp."""
    return 2 if (dtype, arch) == ("fp8", "90") and 4 <= config["num_warps"] <= config["BLOCK_M"] // 32 else 1


@functools.cache
def _capability(device: object) -> int:
    target = triton.runtime.driver.active.get_current_target()
    return target.arch if target.backend == "cuda" else 0
