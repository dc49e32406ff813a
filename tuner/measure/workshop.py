"""The compile pool that a host's devices share."""

import functools
import math
import threading
from collections.abc import Mapping, Sequence
from typing import Self

from tuner.backends.base import Device, DeviceInfo
from tuner.measure.builds import Builds
from tuner.measure.compiler import Compiler
from tuner.measure.pool import Pool, room_for_workers


class Workshop:
    def __init__(
        self, kernel: str, devices: Sequence[Device], timeout_s: float, trials: float = math.inf,
        environment: Mapping[str, str] = {}, share: float = 1.0,
    ) -> None:  # fmt: skip
        """`share` is the part of this host's cores that it may take."""
        self.kernel, self.timeout_s, self.environment = kernel, timeout_s, environment
        # Each timing child keeps a core to itself.
        room = math.ceil(share * room_for_workers(spare_cores=len(devices)))
        size = int(min(room, trials)) if devices[0].timing == "device" else 0
        self.pool = Pool(functools.partial(Compiler, kernel), {**devices[0].environment(), **environment}, size)
        self._builds: dict[tuple[object, ...], Builds] = {}
        self._lock = threading.Lock()
        self._searching: set[object] = set()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.pool.__exit__()

    def builds_for(self, info: DeviceInfo) -> Builds:
        """Devices of one model run each other's binaries."""
        with self._lock:
            return self._builds.setdefault((info.hardware, info.variant), Builds(self.pool, info, self.timeout_s))

    def note(self, bench: object, *, searching: bool) -> None:
        (self._searching.add if searching else self._searching.discard)(bench)

    @property
    def width(self) -> int:
        """Trials in flight for each search. One more than its compilers keeps them busy while the device times."""
        return math.ceil(len(self.pool) / max(len(self._searching), 1)) + 1
