"""What the server's device is, which decides whose jobs it takes and whether old results still hold."""

import contextlib
import functools
import pickle
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tuner.measure.worker import START_TIMEOUT_S, Worker

if TYPE_CHECKING:
    from tuner.devices.base import Device


@dataclass(frozen=True)
class Machine:
    label: str  # as --device takes it
    model: str
    interpreted: bool
    versions: tuple[str, ...]
    hardware: bytes  # pickled, since reading it would bring torch into the server


def probe(text: str) -> Machine:
    from tuner import devices

    device = devices.choose(text)
    with contextlib.closing(Worker(functools.partial(_Probe, device), device.environment())) as worker:
        return worker.call("describe", timeout_s=START_TIMEOUT_S, phase="start-up")


class _Probe:
    def __init__(self, device: "Device", report: object) -> None:
        self._device = device

    def describe(self) -> Machine:
        import triton

        device, info = self._device, self._device.open()
        versions = info.variant, info.driver, info.timer, triton.__version__
        return Machine(
            device.label, info.hardware.name, device.timing != "device", versions, pickle.dumps(info.hardware)
        )
