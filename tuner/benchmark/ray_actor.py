"""What runs on a Ray node: a local session on the one device that Ray assigned, and the template sent to it."""

import contextlib
import sys
import tempfile
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from tuner import backends, templates
from tuner.backends.base import DeviceInfo
from tuner.benchmark.local import LocalBenchmarker, LocalExecutor, LocalSession
from tuner.errors import TunerError
from tuner.templates import TemplateSpec
from tuner_db import Setup, canonical
from tuner_kernels.fingerprint import digest
from tuner_kernels.template import Config, Shape

T = TypeVar("T")


@dataclass(frozen=True)
class TemplateBundle:
    """A template with the source files that it needs, for hosts that share no file system with this one."""

    spec: TemplateSpec  # with `sources`, FILE.py:NAME relative to them
    sources: dict[str, bytes] = field(default_factory=dict)

    @classmethod
    def pack(cls, spec: TemplateSpec) -> "TemplateBundle":
        """Collect a template's file, and the modules beside it that it imports."""
        if not isinstance(spec, str) or ":" not in spec:
            return cls(spec)
        file, _, name = spec.rpartition(":")
        # Hashing its functions also imports what they import only when called.
        digest(tuple(vars(templates.load(spec)).values()))
        path = Path(file).expanduser().resolve()
        files = {path.name}
        for module_name, module in list(sys.modules.items()):
            stem = module_name.replace(".", "/")
            module_file = vars(module).get("__file__") if hasattr(module, "__dict__") else None
            files |= {each for each in (f"{stem}.py", f"{stem}/__init__.py") if module_file == str(path.parent / each)}
        return cls(f"{path.name}:{name}", {each: (path.parent / each).read_bytes() for each in files})

    def unpack(self, folder: Path) -> TemplateSpec:
        """Write the sources into a folder, and return the template's spec on this host."""
        for name, source in self.sources.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(source)
        return f"{folder}/{self.spec}" if self.sources else self.spec


@dataclass
class DeviceActor:
    """A Ray actor that holds a local session. Ray may restart it between any two calls, so each call is complete."""

    bundle: TemplateBundle
    device: str
    timer: str | None
    timeout_s: float
    max_trials: float
    cpu_share: float

    def __post_init__(self) -> None:
        self._stack = contextlib.ExitStack()
        self._lock = threading.Lock()
        self._session: LocalSession | None = None
        self._benchmarkers: dict[tuple[str, int, str], LocalBenchmarker] = {}

    def describe(self) -> tuple[Setup, DeviceInfo, str, int]:
        """Open the device, and return the session's `setup`, `info`, `check_version` and `max_in_flight`."""
        session = self._open()
        return session.setup, session.info, session.check_version, session.max_in_flight

    def on_session(self, setup: Setup, work: Callable[[LocalSession], T]) -> T:
        """Run `work` on the session."""
        return work(self._open_with(setup))

    def on_benchmarker(
        self, setup: Setup, shape: Shape, seed: int, reference: Config | None, work: Callable[[LocalBenchmarker], T]
    ) -> T:
        """Run `work` on that shape's benchmarker."""
        session = self._open_with(setup)
        with self._lock:
            if (key := (canonical(shape), seed, canonical(reference or {}))) not in self._benchmarkers:
                self._benchmarkers[key] = session.benchmarker(shape, seed, reference)
        return work(self._benchmarkers[key])

    def close(self) -> None:
        """Stop the session's workers."""
        self._stack.close()

    def _open(self) -> LocalSession:
        # Not in the constructor, whose errors Ray would report as a dead actor.
        with self._lock:
            if self._session is None:
                spec = self.bundle.unpack(Path(self._stack.enter_context(tempfile.TemporaryDirectory())))
                executor = LocalExecutor([backends.choose_device(self.device, self.timer)], cpu_share=self.cpu_share)
                [[session]] = self._stack.enter_context(executor.sessions(spec, self.timeout_s, 1, self.max_trials))
                self._session = self._stack.enter_context(session)
            return self._session

    def _open_with(self, setup: Setup) -> LocalSession:
        if (session := self._open()).setup != setup:
            raise TunerError(
                "a worker came back on another kind of device, driver, timer or Triton: run the search again"
            )
        return session
