"""Triton attention, GEMM and MoE ops that run from pinned config tables. Only the names in `__all__` are public."""

try:
    import triton  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "Triton is not installed: install torch's build for your GPU, or with no GPU run `pip install triton`",
        name="triton",
    ) from error

from tuner_kernels.acceleration.model import accelerate, undo_accelerate
from tuner_kernels.attention.decode import flash_attn_with_kvcache
from tuner_kernels.attention.dense import flash_attn_func
from tuner_kernels.attention.options import get_scheduler_metadata
from tuner_kernels.attention.sparse import sparse_attention
from tuner_kernels.attention.varlen import flash_attn_varlen_func, segment_attention
from tuner_kernels.backends import interpreter
from tuner_kernels.gemm.op import fused_gemm
from tuner_kernels.hardware import Hardware
from tuner_kernels.integrations.transformers import register_with_transformers
from tuner_kernels.moe.op import fused_moe, grouped_gemm
from tuner_kernels.runtime.lookup import stats, use_table
from tuner_kernels.runtime.pinned import pinned
from tuner_kernels.runtime.pinning import pin_all
from tuner_kernels.template import Key, Template
from tuner_kernels.warming import warm_up

interpreter.patch_triton_3_6()

__all__ = [
    "Hardware",
    "Key",
    "Template",
    "accelerate",
    "flash_attn_func",
    "flash_attn_varlen_func",
    "flash_attn_with_kvcache",
    "fused_gemm",
    "fused_moe",
    "get_scheduler_metadata",
    "grouped_gemm",
    "pin_all",
    "pinned",
    "register_with_transformers",
    "segment_attention",
    "sparse_attention",
    "stats",
    "undo_accelerate",
    "use_table",
    "warm_up",
]
