"""This host's devices."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tuner.backends.base import Device
from tuner.measure.bench import Bench
from tuner.measure.workshop import Workshop


@dataclass(frozen=True)
class Local:
    devices: Sequence[Device]

    @property
    def timing(self) -> str:
        return self.devices[0].timing

    @contextlib.contextmanager
    def seats(self, kernel: str, timeout_s: float, shapes: int, trials: float) -> Iterator[list[list[Bench]]]:
        with Workshop(kernel, self.devices, timeout_s, shapes * trials) as shop, contextlib.ExitStack() as stack:
            yield [[stack.push(Bench(shop, device))] for device in self.devices]
