"""What a device can do at best, as its own libraries show."""

import statistics
from dataclasses import dataclass, replace

import torch

from tuner.backends.base import Call, Device

_SIDE = 8192
_COPY_BYTES = 2**30
_RUNS = 100


@dataclass(frozen=True)
class Ceilings:
    tflops: float  # of a large bf16 product
    gb_per_s: float  # of a large copy, counting reads and writes
    tflops_8bit: float = 0.0  # of an fp8 product, where torch has one for the device


def measure(device: Device) -> Ceilings:
    def us(call: Call) -> float:
        # The first half is dropped, because a card that comes from rest cannot keep its pace.
        return statistics.median(device.time(call, 2 * _RUNS, lambda: None)[_RUNS:])

    def tflops(call: Call) -> float:
        return 2 * _SIDE**3 / us(call) / 1e6

    a, b = (torch.randn(_SIDE, _SIDE, dtype=torch.bfloat16, device=device.torch_device) for _ in range(2))
    source = torch.randn(_COPY_BYTES // 4, device=device.torch_device)
    target = torch.empty_like(source)
    found = Ceilings(tflops(lambda: a @ b.T), 2 * _COPY_BYTES / us(lambda: target.copy_(source)) / 1e3)
    try:
        x, w, one = a.to(torch.float8_e4m3fn), b.to(torch.float8_e4m3fn), source.new_ones(())
        fp8 = tflops(lambda: torch._scaled_mm(x, w.T, one, one, out_dtype=torch.bfloat16))
    except (RuntimeError, ValueError):
        return found
    return replace(found, tflops_8bit=fp8)
