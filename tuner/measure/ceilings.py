"""What a device can do at best, as its own libraries show."""

import statistics
from dataclasses import dataclass

import torch

from tuner.devices.base import Call, Device

_SIDE = 8192
_COPY_BYTES = 2**30
_RUNS = 100


@dataclass(frozen=True)
class Ceilings:
    tflops: float  # of a large bf16 product
    gb_per_s: float  # of a large copy, counting reads and writes


def measure(device: Device) -> Ceilings:
    def us(call: Call) -> float:
        # The first half is dropped, because a card that comes from rest cannot keep its pace.
        return statistics.median(device.time(call, 2 * _RUNS, lambda: None)[_RUNS:])

    a, b = (torch.randn(_SIDE, _SIDE, dtype=torch.bfloat16, device=device.torch_device) for _ in range(2))
    source = torch.randn(_COPY_BYTES // 4, device=device.torch_device)
    target = torch.empty_like(source)
    return Ceilings(2 * _SIDE**3 / us(lambda: a @ b.T) / 1e6, 2 * _COPY_BYTES / us(lambda: target.copy_(source)) / 1e3)
