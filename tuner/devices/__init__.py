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
