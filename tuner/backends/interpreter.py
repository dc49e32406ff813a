"""Triton's CPU interpreter, for use without a GPU."""

import os
import time
from typing import Any

import torch

from tuner.backends import interpreter_bf16, interpreter_speed
from tuner.backends.base import Call, DeviceInfo
from tuner.errors import BadInput
from tuner_db import KernelMetadata
from tuner_kernels.backends import hardware_of


class Interpreter:
    """A `Device` that runs kernels in Triton's interpreter. It checks results, but its times predict no GPU's."""

    timing = "interpreter"
    label = torch_device = "cpu"
    timer: str | None = None

    def __init__(self, index: int = 0, timer: str | None = None) -> None:
        if timer:
            raise BadInput(f"--timer {timer} needs a GPU, and this would run on Triton's interpreter: drop --timer")

    @staticmethod
    def count() -> int:
        return 1

    def environment(self) -> dict[str, str]:
        return {"TRITON_INTERPRET": "1"}

    def open(self) -> DeviceInfo:
        interpreter_bf16.patch()
        interpreter_speed.patch()
        # The tensors are small, and on a busy host each parallel op would wait milliseconds for its threads.
        torch.set_num_threads(1)
        return DeviceInfo(
            hardware=hardware_of(torch.device("cpu")),
            variant="Triton's interpreter",
            driver="none",
            timer="host clock",
            memory_bytes=os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"),
            float64=True,
            target=None,
        )

    def synchronize(self) -> None:
        pass

    def delay_queue(self) -> None:
        pass

    def time(self, call: Call, count: int, reset: Call) -> list[float]:
        times = []
        for _ in range(count):
            reset()
            start = time.perf_counter()
            call()
            times.append((time.perf_counter() - start) * 1e6)
        return times

    def kernel_metadata(self, kernel: Any) -> KernelMetadata:
        return {}

    def is_fault(self, error: BaseException) -> bool:
        return False
