"""The devices that kernels can be tuned on."""

import re

from tuner.devices.base import Device
from tuner.devices.cpu import Interpreter
from tuner.devices.cuda import Cuda
from tuner.devices.xpu import Xpu
from tuner.errors import BadInput, unknown

# In the order that `auto` prefers.
_KINDS: dict[str, type[Xpu | Cuda | Interpreter]] = {"xpu": Xpu, "cuda": Cuda, "cpu": Interpreter}


def available() -> list[Device]:
    return [kind(index) for kind in _KINDS.values() for index in range(kind.count())]


def choose(text: str) -> Device:
    if text.lower() == "auto":
        return available()[0]
    found = re.fullmatch(r"(\w+)(?::(\d+))?", text.lower())
    if not found or found[1] not in _KINDS:
        raise unknown("device", text, ["auto", *_KINDS])
    kind, index = _KINDS[found[1]], int(found[2] or 0)
    if index >= kind.count():
        raise BadInput(f"torch sees no device {text}: choose from {', '.join(d.label for d in available())}")
    return kind(index)


def choose_several(text: str) -> list[Device]:
    """From a list such as `xpu:0,xpu:2`, or `xpu:all`. The interpreter may be named more than once."""
    chosen: list[Device] = []
    for part in map(str.strip, text.lower().split(",")):
        kind, _, index = part.partition(":")
        first = choose(kind if index == "all" else part)
        chosen += [each for each in available() if type(each) is type(first)] if index == "all" else [first]
    if len(set(map(type, chosen))) > 1:
        raise BadInput(f"--device {text} mixes kinds of device: search each kind with a command of its own")
    return chosen if chosen[0].timing == "interpreter" else list({each.label: each for each in chosen}.values())
