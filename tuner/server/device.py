"""Describes the server's device. That decides which jobs it takes, and whether a finished job's results still hold."""

import contextlib
import pickle
from dataclasses import dataclass
from typing import NamedTuple

from tuner.benchmark.process import START_TIMEOUT_S, ChildProcess


class DeviceOptions(NamedTuple):
    """The server's --device, --ray and --timer, which it passes to every search."""

    device: str
    ray: str | None
    timer: str | None = None


@dataclass(frozen=True)
class ServerDevice:
    """The server's devices. If there are several, every field but `labels` describes the first."""

    kind: str  # "xpu", "cuda" or "cpu"
    labels: tuple[str, ...]  # as --device takes them; empty with Ray, whose devices are on other hosts
    model: str
    interpreted: bool
    timer: str
    versions: tuple[str, ...]
    hardware: bytes  # a pickled Hardware, since unpickling it would import torch into the server

    def matches(self, devices: str) -> bool:
        """Returns whether a request's --device names only devices that this server uses."""
        known = {"auto", self.kind, f"{self.kind}:all", *self.labels}
        return all(device.strip() in known for device in devices.lower().split(","))


def describe_device(options: DeviceOptions) -> ServerDevice:
    """Opens the device in a short-lived child process, and returns its description."""
    # The server itself must not connect to Ray, which kills a process that has lost its cluster.
    with contextlib.closing(ChildProcess(_DeviceProbe)) as child:
        return child.proxy(START_TIMEOUT_S, "start-up").describe(options)


class _DeviceProbe:
    def describe(self, options: DeviceOptions) -> ServerDevice:
        from tuner.search.scheduler import choose_executor
        from tuner_kernels.registry import TEMPLATES

        # A session cannot start without a template, and any will do.
        kernel = next(iter(TEMPLATES))
        with choose_executor(*options).sessions(kernel, START_TIMEOUT_S, 1, 0) as groups, groups[0][0] as session:
            setup, hardware = session.setup, session.info.hardware
        return ServerDevice(
            kind={"hip": "cuda"}.get(hardware.backend, hardware.backend),
            labels=() if options.ray else tuple(group[0].label for group in groups),
            model=setup.device,
            interpreted=setup.interpreted,
            timer=setup.timer,
            versions=(setup.variant, setup.driver, setup.timer, setup.triton),
            hardware=pickle.dumps(hardware),
        )
