"""Intel GPUs. Stages are a prefetch depth here and take no shared memory; registers are what runs out."""

import torch

from tuner_kernels.hardware import Hardware
from tuner_kernels.template import Config, Shape, Space
from tuner_kernels.vendors.plan import Plan, configs

_STYLES = ["pointers", "descriptors"]
_ATTENTION: Space = {
    "BLOCK_M": [16, 32, 64, 128, 256],
    "BLOCK_N": [16, 32, 64, 128],
    "num_stages": [1, 2, 3, 4],
    "num_warps": [2, 4, 8, 16, 32, 64],
    "grf_mode": ["128", "256"],
    "LOADS": _STYLES,
    "PEEL": [0, 1],
}
_GEMM: Space = {
    "BLOCK_M": [8, 16, 32, 64, 128, 256],
    "BLOCK_N": [32, 64, 128, 256, 512, 1024],
    "BLOCK_K": [16, 32, 64],
    "num_stages": [1, 2, 3, 4],
    "num_warps": [4, 8, 16, 32, 64],
    "grf_mode": ["128", "256"],
    "LOADS": _STYLES,
    "GROUP_M": [1, 4, 8, 16],
    "PERSISTENT": [0],
    "SUBTILE": [1],
}


def describe(index: int) -> Hardware:
    card = torch.xpu.get_device_properties(index)
    arch = {0x0B: "pvc", 0xE2: "bmg"}.get(card.device_id >> 8, f"{card.device_id:#06x}")
    return Hardware("xpu", card.name, arch, card.gpu_subslice_count, card.local_mem_size, card.max_num_sub_groups)


def plan(family: str, hardware: Hardware) -> Plan:
    return _PLANS[family]


def _fits(config: Config, shape: Shape, hardware: Hardware) -> bool:
    return config["num_warps"] <= min(hardware.max_warps, 64 if config["grf_mode"] == "128" else 32)


def _attention_picks(shape: Shape, hardware: Hardware) -> list[Config]:
    return configs(_ATTENTION, (128, 64, 3, 16, "256", "descriptors", 1), (64, 32, 2, 8, "256", "pointers", 1))


def _gemm_picks(shape: Shape, hardware: Hardware) -> list[Config]:
    return configs(
        _GEMM, (256, 256, 32, 3, 32, "256", "descriptors", 4, 0, 1), (64, 128, 32, 2, 32, "256", "pointers", 4, 0, 1)
    )


_PLANS = {"attention": Plan(_ATTENTION, _attention_picks, _fits), "gemm": Plan(_GEMM, _gemm_picks, _fits)}
