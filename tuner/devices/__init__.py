"""The devices that kernels can be tuned on."""

import copy
import re

from tuner.devices.base import TIMERS, Device
from tuner.devices.cpu import Interpreter
from tuner.devices.cuda import Cuda
from tuner.devices.xpu import Xpu
from tuner.errors import BadInput, NoDevice, unknown

# In the order that `auto` prefers.
_KINDS: dict[str, type[Xpu | Cuda | Interpreter]] = {"xpu": Xpu, "cuda": Cuda, "cpu": Interpreter}


def available() -> list[Device]:
    return [kind(index) for kind in _KINDS.values() for index in range(kind.count())]


def choose(text: str, timer: str | None = None) -> Device:
    if text.lower() == "auto":
        return next(kind for kind in _KINDS.values() if kind.count())(0, timer)
    found = re.fullmatch(r"(\w+)(?::(\d+))?", text.lower())
    if not found or found[1] not in _KINDS:
        raise unknown("device", text, ["auto", *_KINDS])
    kind, index = _KINDS[found[1]], int(found[2] or 0)
    if index >= kind.count():
        raise NoDevice(f"torch sees no device {text}: choose from {', '.join(d.label for d in available())}")
    return kind(index, timer)


def choose_several(text: str, timer: str | None = None) -> list[Device]:
    """From a list such as `xpu:0,xpu:2`, or `xpu:all`. The interpreter may be named more than once."""
    chosen: list[Device] = []
    for part in map(str.strip, text.lower().split(",")):
        kind, _, index = part.partition(":")
        first = choose(kind if index == "all" else part, timer)
        if index == "all":
            chosen += [choose(each.label, timer) for each in available() if type(each) is type(first)]
        else:
            chosen.append(first)
    if len(set(map(type, chosen))) > 1:
        raise BadInput(f"--device {text} mixes kinds of device: search each kind with a command of its own")
    return chosen if chosen[0].timing == "interpreter" else list({each.label: each for each in chosen}.values())


def with_timer(device: Device, timer: str | None) -> Device:
    """Returns a copy of a GPU that uses the timer of some stored results. The interpreter is returned as it is."""
    if device.timing != "device" or timer not in TIMERS:
        return device
    device = copy.copy(device)
    device.timer = timer
    return device
