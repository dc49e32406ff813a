"""What the server's devices are, which decides whose jobs it takes and whether old results still hold."""

import contextlib
import pickle
from dataclasses import dataclass
from typing import NamedTuple

from tuner.benchmark.process import START_TIMEOUT_S, ChildProcess


class Site(NamedTuple):
    """Where jobs run, as `search` takes it."""

    device: str
    ray: str | None
    timer: str | None = None


@dataclass(frozen=True)
class Machine:
    kind: str
    labels: tuple[str, ...]  # of the devices on this host, as --device takes them
    # The rest is the first device's.
    model: str
    interpreted: bool
    timer: str
    versions: tuple[str, ...]
    hardware: bytes  # pickled, since reading it would bring torch into the server

    def has(self, devices: str) -> bool:
        known = {"auto", self.kind, f"{self.kind}:all", *self.labels}
        return all(device.strip() in known for device in devices.lower().split(","))


def probe(site: Site) -> Machine:
    # In a child that ends at once, since Ray kills a process that has lost its cluster.
    with contextlib.closing(ChildProcess(_Probe, {})) as worker:
        return worker.proxy(START_TIMEOUT_S, "start-up").describe(site)


class _Probe:
    def describe(self, site: Site) -> Machine:
        from tuner.search.scheduler import choose_executor
        from tuner_kernels.registry import TEMPLATES

        # A bench needs a template to start, and any will do.
        kernel = next(iter(TEMPLATES))
        with choose_executor(*site).sessions(kernel, START_TIMEOUT_S, 1, 0) as groups, groups[0][0] as seat:
            setup, hardware = seat.setup, seat.info.hardware
        return Machine(
            kind={"hip": "cuda"}.get(hardware.backend, hardware.backend),
            labels=() if site.ray else tuple(group[0].label for group in groups),
            model=setup.device,
            interpreted=setup.interpreted,
            timer=setup.timer,
            versions=(setup.variant, setup.driver, setup.timer, setup.triton),
            hardware=pickle.dumps(hardware),
        )
