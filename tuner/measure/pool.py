"""Several workers of one kind, for work that needs no device."""

import os
import queue
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Self

from tuner.measure.station import Station
from tuner.measure.worker import START_TIMEOUT_S

_MOST_WORKERS = 32
_WORKER_BYTES = 2**30


def room_for_workers(spare_cores: int) -> int:
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return max(min(len(os.sched_getaffinity(0)) - spare_cores, memory // _WORKER_BYTES, _MOST_WORKERS), 1)


class Pool:
    """Its methods block until a worker is free; `threads` is for calling them side by side."""

    def __init__(self, make_server: Callable[..., Any], environment: Mapping[str, str], size: int) -> None:
        self._stations = [Station(make_server, {**environment, "OMP_NUM_THREADS": "1"}) for _ in range(size)]
        self._idle: queue.LifoQueue[Station] = queue.LifoQueue()
        for station in self._stations:
            self._idle.put(station)
        self.threads = ThreadPoolExecutor(2 * size + 2)

    def __len__(self) -> int:
        return len(self._stations)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with ThreadPoolExecutor(_MOST_WORKERS) as closers:
            closers.map(Station.close, self._stations)
        self.threads.shutdown(cancel_futures=True)

    def ask(self, method: str, *args: Any) -> Any:
        return self._on_a_station(lambda station: station.ask(method, *args, timeout_s=START_TIMEOUT_S))

    def attempt(self, method: str, *args: Any, timeout_s: float, prepare: Sequence[Any] = ()) -> Any:
        """A config's compile. With `prepare`, the worker's method of that name runs first, outside the deadline."""

        def compile_on(station: Station) -> Any:
            def first() -> None:
                if prepare:
                    station.ask("prepare", *prepare, timeout_s=START_TIMEOUT_S)

            return station.attempt(method, *args, timeout_s=timeout_s, phase="compile", first=first)

        return self._on_a_station(compile_on)

    def _on_a_station(self, work: Callable[[Station], Any]) -> Any:
        station = self._idle.get()
        try:
            return work(station)
        finally:
            self._idle.put(station)
