"""What a search needs of the devices that it runs on, wherever they are."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

from tuner.backends.base import DeviceInfo
from tuner.measure.ceilings import Ceilings
from tuner.search import loop
from tuner_db import Setup
from tuner_kernels.template import Config, Shape


class Track(loop.Track, Protocol):
    def compare(self, config: Config) -> tuple[list[float], dict[str, list[float]], dict[str, str]]: ...


class Seat(Protocol):
    """One device's bench. Entering waits until it is ready; leaving is safe from any thread, at any time."""

    label: str
    setup: Setup
    info: DeviceInfo
    check: str

    def __enter__(self) -> Any: ...

    def __exit__(self, *_: object) -> None: ...

    def claim(self) -> float: ...

    def track(self, shape: Shape, seed: int) -> Track: ...

    def ceilings(self) -> Ceilings: ...


class Fleet(Protocol):
    @property
    def timing(self) -> str: ...

    def seats(
        self, kernel: str, timeout_s: float, shapes: int, trials: float
    ) -> AbstractContextManager[Sequence[Sequence[Seat]]]:
        """Groups of seats that are known to be alike. A search waits for one seat of each group at least."""
