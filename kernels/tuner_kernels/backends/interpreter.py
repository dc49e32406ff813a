"""Triton's interpreter, which runs kernels on the CPU. Its figures are nominal."""

from typing import Any

import torch
import triton

from tuner_kernels.common.math import INTERPRETED
from tuner_kernels.hardware import Core, Footprint, Hardware
from tuner_kernels.template import Config


def describe(index: int) -> Hardware:
    """Describe the interpreter as a small device."""
    # With only three cores, a persistent kernel loops even on a small shape.
    return Hardware("cpu", "cpu", "interpreter", cores=3, shared_bytes=2**31, max_warps=64)


def allows_tf32(hardware: Hardware) -> bool:
    """Return whether torch may use TF32 on the CPU."""
    return torch.backends.mkldnn.matmul.fp32_precision == "tf32"  # type: ignore[attr-defined]


def core(config: Config, hardware: Hardware) -> Core:
    """Return a nominal core, so that a search can use a cost model as it does on a GPU."""
    return Core(
        flops_per_clock=1024,
        dram_bytes_per_clock=8,
        warp_size=32,
        warps_per_mma=1,
        smem_buffers=0,
        registers=2**16,
        min_regs_per_thread=32,
        max_regs_per_thread=255,
    )


def fits(config: Config, tiles: Footprint, dtype: str, hardware: Hardware) -> bool:
    """Return True: the interpreter has no shared memory or registers to run out of."""
    return True


def patch_triton_3_6() -> None:
    """Fix Triton 3.6's interpreter, which cannot run a loop with a run-time bound under numpy 2.4 or later."""
    if not (INTERPRETED and triton.__version__.startswith("3.6.")):
        return
    from triton.runtime import interpreter

    patch_tensor = interpreter._patch_lang_tensor

    def patch_tensor_and_index(tensor: type, scope: Any) -> None:
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = patch_tensor_and_index
