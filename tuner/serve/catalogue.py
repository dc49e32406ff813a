"""The kernels that a server offers. They stay in a child, since a huge shape can exhaust the code that completes it."""

import functools
import threading
from collections.abc import Mapping, Sequence
from typing import Any

from tuner.benchmark.process import START_TIMEOUT_S, ChildProcess, WorkerLost
from tuner.errors import BadInput, TunerError
from tuner.serve.machine import Site, probe

_READ_TIMEOUT_S = 30


class Catalogue:
    def __init__(self, registered: Sequence[str], site: Site) -> None:
        self._registered = registered
        self._lock = threading.RLock()
        self._worker = ChildProcess(functools.partial(_reader, registered, {}), {})
        try:
            self.machine = probe(site)
            self.specs: dict[str, str] = self._ask("open")
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._worker.close()

    def key(self, kernel: str, text: str) -> tuple[str, dict[str, Any]]:
        """The kernel's own name, and the part of the shape that a table knows."""
        return self._ask("key", kernel, text)

    def entries(
        self, given: Sequence[Mapping[str, Any]], settings: Mapping[str, Sequence[str]]
    ) -> list[dict[str, Any]]:
        with self._lock:
            self._refresh([entry["kernel"] for entry in given])
            return self._ask("entries", given, settings, self.machine.hardware)

    def versions(self, kernels: Sequence[str]) -> list[str]:
        """All that a search of these would depend on, were it run now."""
        with self._lock:
            self._refresh(kernels)
            return [*self.machine.versions, *(self._ask("version", name) for name in kernels)]

    def _refresh(self, kernels: Sequence[str]) -> None:
        if self._ask("edited") or self._ask("lacks", kernels):
            self._worker.close()

    def _ask(self, method: str, *args: Any) -> Any:
        with self._lock:
            if self._worker.closed:
                self._worker = ChildProcess(functools.partial(_reader, self._registered, self.specs), {})
                try:
                    self.specs = self._worker.proxy(START_TIMEOUT_S, "start-up").open()
                except (TunerError, WorkerLost) as error:
                    self._worker.close()
                    raise TunerError(f"the server cannot load its templates: {error}") from error
            try:
                return getattr(self._worker.proxy(_READ_TIMEOUT_S, "reading"), method)(*args)
            except WorkerLost as error:
                if error.timed_out:
                    raise BadInput(
                        f"the shapes took over {_READ_TIMEOUT_S} s to read: give fewer or smaller"
                    ) from error
                raise TunerError(f"the request could not be read, so send it again: {error}") from error


def _reader(registered: Sequence[str], offered: Mapping[str, str]) -> Any:
    from tuner.serve.reader import Reader

    return Reader(registered, offered)
