"""Vendor support: the devices that run and time kernels, and the targets that compile for a GPU that is absent."""

import copy
import re
from typing import NamedTuple

from tuner.backends.amd import AmdTarget
from tuner.backends.base import TIMERS, Device, Target
from tuner.backends.intel.device import XpuDevice
from tuner.backends.intel.target import IntelTarget
from tuner.backends.interpreter import Interpreter
from tuner.backends.nvidia import CudaDevice, NvidiaTarget
from tuner.errors import BadInput, NoDevice, unknown_name
from tuner_kernels import Hardware


class Backend(NamedTuple):
    """One vendor's classes: `device` serves `--device NAME:INDEX`, and `target` serves `--target NAME:ARCH`."""

    device: type[Device] | None
    target: type[Target] | None


# `--device auto` takes the first of these that has a device.
BACKENDS = {
    "xpu": Backend(XpuDevice, IntelTarget),
    "cuda": Backend(CudaDevice, NvidiaTarget),
    "hip": Backend(None, AmdTarget),  # ROCm's torch presents AMD GPUs as `cuda` devices
    "cpu": Backend(Interpreter, None),
}


def available_devices() -> list[Device]:
    """Returns every device that torch sees on this host, with the interpreter last."""
    return [kind(index) for kind in _device_classes().values() for index in range(kind.count())]


def choose_device(text: str, timer: str | None = None) -> Device:
    """Returns the device that `--device` names, such as `auto`, `cuda` or `xpu:1`. It is not opened yet."""
    kinds = _device_classes()
    if text.lower() == "auto":
        return next(kind for kind in kinds.values() if kind.count())(0, timer)
    found = re.fullmatch(r"(\w+)(?::(\d+))?", text.lower())
    if not found or found[1] not in kinds:
        raise unknown_name("device", text, ["auto", *kinds])
    kind, index = kinds[found[1]], int(found[2] or 0)
    if index >= kind.count():
        raise NoDevice(f"torch sees no device {text}: choose from {', '.join(d.label for d in available_devices())}")
    return kind(index, timer)


def choose_devices(text: str, timer: str | None = None) -> list[Device]:
    """Returns the devices of a list such as `xpu:0,xpu:2` or `xpu:all`. Only the interpreter may appear twice."""
    chosen: list[Device] = []
    for part in map(str.strip, text.lower().split(",")):
        kind, _, index = part.partition(":")
        first = choose_device(kind if index == "all" else part, timer)
        if index == "all":
            chosen += [choose_device(each.label, timer) for each in available_devices() if type(each) is type(first)]
        else:
            chosen.append(first)
    if len(set(map(type, chosen))) > 1:
        raise BadInput(f"--device {text} mixes kinds of device: search each kind with a command of its own")
    return chosen if chosen[0].timing == "interpreter" else list({each.label: each for each in chosen}.values())


def with_timer(device: Device, timer: str | None) -> Device:
    """Returns a copy of a GPU device that uses `timer`. For the interpreter, or no known timer, returns `device`."""
    if device.timing != "device" or timer not in TIMERS:
        return device
    device = copy.copy(device)
    device.timer = timer
    return device


def choose_target(text: str) -> Target:
    """Returns the offline compile target that `--target` names, such as `cuda:90` or `xpu:pvc`."""
    kind, arch = _parse_target(text)
    return kind(arch)


def typical_card(text: str) -> Hardware:
    """Returns the hardware facts of a typical card of a target. Unlike `choose_target`, it needs no compiler."""
    kind, arch = _parse_target(text)
    return kind.card(arch)


def _device_classes() -> dict[str, type[Device]]:
    return {name: backend.device for name, backend in BACKENDS.items() if backend.device}


def _parse_target(text: str) -> tuple[type[Target], str]:
    kinds = {name: backend.target for name, backend in BACKENDS.items() if backend.target}
    name, _, arch = text.lower().partition(":")
    if name not in kinds or arch not in kinds[name].archs:
        raise unknown_name("target", text, (f"{name}:{arch}" for name, kind in kinds.items() for arch in kind.archs))
    return kinds[name], arch
