"""AMD GPUs, through ROCm's torch."""

import torch

from tuner_kernels.backends import footprint
from tuner_kernels.backends.plan import Core, Plan, configs
from tuner_kernels.hardware import Hardware
from tuner_kernels.template import Config, Space

_ATTENTION: Space = {
    "BLOCK_M": [16, 32, 64, 128, 256],
    "BLOCK_N": [16, 32, 64, 128],
    "num_stages": [1, 2],
    "num_warps": [2, 4, 8],
    "LOADS": ["pointers", "descriptors"],
    "PEEL": [0, 1],
}
_GEMM: Space = {
    "BLOCK_M": [16, 32, 64, 128, 256],
    "BLOCK_N": [32, 64, 128, 256],
    "BLOCK_K": [32, 64, 128],
    "num_stages": [1, 2],
    "num_warps": [4, 8],
    "LOADS": ["pointers", "descriptors"],
    "GROUP_M": [4, 8],
    "PERSISTENT": [0],
    "SUBTILE": [1],
}
_ATTENTION_PICKS = configs(_ATTENTION, (128, 64, 1, 4, "pointers", 1), (16, 16, 1, 4, "pointers", 1))
_DECODE_PICKS = configs(_ATTENTION, (16, 64, 2, 4, "pointers", 0), (16, 16, 1, 4, "pointers", 0))
_GEMM_PICKS = configs(_GEMM, (128, 128, 64, 2, 4, "pointers", 4, 0, 1), (32, 32, 32, 2, 4, "pointers", 4, 0, 1))


def describe(index: int) -> Hardware:
    card = torch.cuda.get_device_properties(index)
    arch = card.gcnArchName.split(":")[0]
    return Hardware("hip", card.name, arch, card.multi_processor_count, card.shared_memory_per_block, 16)


def allows_tf32(hardware: Hardware) -> bool:
    return hardware.arch == "gfx942" and torch.backends.cuda.matmul.fp32_precision == "tf32"


def core(config: Config, hardware: Hardware) -> Core:
    buffers = max(config["num_stages"] - 1, 1)
    return Core(2048, 8, lanes=64, team=1, buffers=buffers, registers=2**17, fewest_registers=32, most_registers=512)


def plan(family: str, hardware: Hardware) -> Plan:
    return _PLANS[family]


def _fits(config: Config, hardware: Hardware, tiles: footprint.Footprint) -> bool:
    return (
        config["num_warps"] <= hardware.max_warps
        and max(config["num_stages"] - 1, 1) * tiles.stage_bytes <= hardware.shared_bytes
        and tiles.accumulators <= 256 * 64 * config["num_warps"]
    )


_PLANS = {
    "attention": Plan(
        _ATTENTION, lambda s, h: _ATTENTION_PICKS, lambda c, s, h: _fits(c, h, footprint.attention(c, s))
    ),
    "decode": Plan(_ATTENTION, lambda s, h: _DECODE_PICKS, lambda c, s, h: _fits(c, h, footprint.attention(c, s))),
    "gemm": Plan(_GEMM, lambda s, h: _GEMM_PICKS, lambda c, s, h: _fits(c, h, footprint.gemm(c, s))),
}
