"""Several workers of one kind, for work that needs no device."""

import contextlib
import os
import queue
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from typing import Any, Self

from tuner.measure.station import Station
from tuner.measure.worker import START_TIMEOUT_S
from tuner_db import Outcome

_MOST_WORKERS = 32
_WORKER_BYTES = 2**30
# A new worker takes about this long to start, so a compile that nobody wants gets as long to end by itself.
_GRACE_S = 4

Wanted = Callable[[], bool]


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
        self._working: dict[Station, Wanted] = {}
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

    def attempt(
        self, method: str, *args: Any, timeout_s: float, prepare: Sequence[Any] = (), wanted: Wanted = lambda: True
    ) -> Any:
        """A config's compile. With `prepare`, the worker's method of that name runs first, outside the deadline.

        Once it is no longer `wanted` it may be dropped, and then raises CancelledError.
        """

        def compile_on(station: Station) -> Any:
            def first() -> None:
                if not wanted():
                    raise CancelledError
                if prepare:
                    station.ask("prepare", *prepare, timeout_s=START_TIMEOUT_S)

            result = station.attempt(method, *args, timeout_s=timeout_s, phase="compile", first=first)
            if isinstance(result, Outcome) and result.status == "crash" and not wanted():
                raise CancelledError
            return result

        return self._on_a_station(compile_on, wanted)

    def _on_a_station(self, work: Callable[[Station], Any], wanted: Wanted = lambda: True) -> Any:
        station = self._free_station(wanted)
        self._working[station] = wanted
        try:
            return work(station)
        finally:
            del self._working[station]
            self._idle.put(station)

    def _free_station(self, wanted: Wanted) -> Station:
        while wanted():
            with contextlib.suppress(queue.Empty):
                return self._idle.get(timeout=_GRACE_S)
            for station, still_wanted in list(self._working.items()):
                if wanted() and not still_wanted():
                    station.interrupt()
        raise CancelledError
