"""Triton's interpreter. Its spaces reach every code path of the kernels, on tiles that suit small shapes."""

import torch

from tuner_kernels.backends.plan import Core, Plan, configs
from tuner_kernels.hardware import Hardware
from tuner_kernels.template import Config, Space

_STYLES = ["pointers", "descriptors", "tma"]
_ATTENTION: Space = {
    "BLOCK_M": [16, 32, 64, 128],
    "BLOCK_N": [16, 32, 64, 128],
    "num_stages": [2],
    "num_warps": [4],
    "LOADS": _STYLES,
    "PEEL": [0, 1],
}
_GEMM: Space = {
    "BLOCK_M": [16, 32, 64, 128],
    "BLOCK_N": [32, 64, 128],
    "BLOCK_K": [32, 64, 128],
    "num_stages": [2],
    "num_warps": [4],
    "LOADS": _STYLES,
    "GROUP_M": [1, 4],
    "PERSISTENT": [0, 1],
    "SUBTILE": [1, 2, 4],
}
_ATTENTION_PICKS = configs(_ATTENTION, *((side, side, 2, 4, "pointers", 1) for side in (64, 32, 16)))
_PLANS = {
    "attention": Plan(_ATTENTION, lambda *_: _ATTENTION_PICKS, lambda *_: True),
    "decode": Plan(_ATTENTION, lambda *_: _ATTENTION_PICKS, lambda *_: True),
    "gemm": Plan(_GEMM, lambda *_: configs(_GEMM, (64, 64, 64, 2, 4, "pointers", 4, 0, 1)), lambda *_: True),
}


def describe(index: int) -> Hardware:
    # Three cores make a persistent program loop even on a small shape.
    return Hardware("cpu", "cpu", "interpreter", cores=3, shared_bytes=2**31, max_warps=64)


def allows_tf32(hardware: Hardware) -> bool:
    return torch.backends.mkldnn.matmul.fp32_precision == "tf32"  # type: ignore[attr-defined]


def core(config: Config, hardware: Hardware) -> Core:
    """A nominal one, so that a search takes the same path as on a GPU."""
    return Core(1024, 8, lanes=32, team=1, buffers=0, registers=2**16, fewest_registers=32, most_registers=255)


def plan(family: str, hardware: Hardware) -> Plan:
    return _PLANS[family]
