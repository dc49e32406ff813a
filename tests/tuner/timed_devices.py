"""Scripted devices whose runs take real time and no processor, for several to work side by side.

They stand in for our own `Device` protocol and keep its contract, which test_devices.py checks on the real devices.
They model no vendor's timer: fake_xpu.py does that.
"""

import os
import time

import torch
from triton.backends.compiler import GPUTarget

from tuner.backends.base import DeviceInfo
from tuner.backends.interpreter import Interpreter
from tuner_kernels import Hardware, Template


class Card(Interpreter):
    """Every run takes `us`. Each timing is noted in `log`, if there is one."""

    timing = "device"

    def __init__(self, index, us, model="Card A", driver="1", log=None):
        self.label, self.us, self.model, self.driver, self.log = f"card:{index}", us, model, driver, log

    def open(self):
        hardware = Hardware("cuda", self.model, "90", 100, 200_000, 32)
        target, uid = GPUTarget("cuda", 90, 32), f"{os.getppid()}{self.label}"
        return DeviceInfo(hardware, "", self.driver, "scripted", 2**30, True, target, uid)

    def time(self, call, count, reset):
        reset()
        size = len(call())
        time.sleep(count * self.us / 1e6)
        if self.log:
            with open(self.log, "a") as log:
                print(self.label, size, file=log)
        return [self.us] * count


plain = Template(
    name="plain",
    shape={"n": int},
    space={"N": range(1000)},
    default={"N": 0},
    inputs=lambda shape, device: (torch.rand(shape["n"], device=device),),
    launch=lambda config, x: x + 1,
    reference=lambda x: x + 1,
)
