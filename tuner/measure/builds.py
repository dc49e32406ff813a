"""Compiles configs in the pool, and knows which binaries exist: one serves every shape that specialises alike."""

import contextlib
import dataclasses
import logging
import threading
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from concurrent.futures import CancelledError
from typing import Any

from tuner.backends.base import DeviceInfo
from tuner.errors import TunerError
from tuner.measure.compiler import Unbuilt
from tuner.measure.pool import Pool
from tuner_db import Outcome, canonical
from tuner_kernels.template import Config, Shape

log = logging.getLogger(__name__)


@dataclasses.dataclass
class _Binary:
    config: Config
    lock: threading.Lock = dataclasses.field(default_factory=threading.Lock)
    outcome: Outcome | None = None
    shape: Shape | None = None  # the one that it was compiled for
    tried_on: set[str] = dataclasses.field(default_factory=set)

    @property
    def exists(self) -> bool:
        return self.outcome is not None and self.outcome.status == "ok"


class Builds:
    def __init__(self, pool: Pool, info: DeviceInfo, timeout_s: float) -> None:
        self._pool, self._info, self._timeout_s = pool, info, timeout_s
        self._binaries: dict[Hashable, dict[str, _Binary]] = defaultdict(dict)
        self._kinds: dict[str, Hashable] = {}
        self._probe: Config | None = None
        self._probing = threading.Lock()
        self._changed = threading.Condition()
        self._busy = 0
        self._begun: set[str] = set()
        self._ended: set[str] = set()
        self._warned = False

    def begin(self, shape: Shape) -> None:
        self._begun.add(key := canonical(shape))
        self._ended.discard(key)

    def end(self, shape: Shape) -> None:
        """Its compiles go on, which fills the cache, unless their workers are needed."""
        self._ended.add(canonical(shape))

    def built(self, shape: Shape) -> list[Config]:
        """The configs that other shapes' searches, or looking ahead, have compiled for this one."""
        key = canonical(shape)
        binaries = list(self._binaries_for(shape, self._probe).values()) if self._probe is not None else []
        return [each.config for each in binaries if each.exists and (each.shape != shape or key not in each.tried_on)]

    def build(self, shape: Shape, config: Config) -> Outcome | None:
        """None if there is no pool or it could not tell."""
        if not len(self._pool):
            return None
        with self._counted():
            binary = self._binary(shape, config)
            binary.tried_on.add(canonical(shape))
            outcome = self._compile(binary, shape)
        # Only the first trial to use a binary is charged for it.
        binary.outcome = outcome and dataclasses.replace(outcome, compile_s=0.0)
        return outcome

    def ahead(self, shape: Shape, configs: Iterable[Config]) -> None:
        """Compiles for a later shape, on workers that would idle. Returns when all have started or its turn comes."""

        def compile_one(config: Config) -> None:
            try:
                with contextlib.suppress(CancelledError, TunerError):
                    self._compile(self._binary(shape, config), shape)
            finally:
                self._count(-1)

        for config in configs:
            with self._changed:
                # One worker is left for whatever the current search wants next.
                self._changed.wait_for(lambda: self._busy < max(len(self._pool) - 1, 1))
                if canonical(shape) in self._begun:
                    return
                self._busy += 1
            threading.Thread(target=compile_one, args=(config,), daemon=True).start()

    def _compile(self, binary: _Binary, shape: Shape) -> Outcome | None:
        with binary.lock:
            # Shapes are matched by one config, so a failure is not held against another shape.
            if not (binary.exists or binary.shape == shape):
                built = self._attempt("build", shape, binary.config, self._info.hardware.shared_bytes)
                binary.outcome, binary.shape = None if isinstance(built, Unbuilt) else built, shape
                if isinstance(built, Unbuilt) and not (built.reached_compiler or self._warned):
                    self._warned = True
                    log.warning(
                        "Compiling one config at a time, since the template fails on meta tensors: %s", built.reason
                    )
            return binary.outcome

    def _binary(self, shape: Shape, config: Config) -> _Binary:
        return self._binaries_for(shape, config).setdefault(canonical(config), _Binary(config))

    def _binaries_for(self, shape: Shape, config: Config) -> dict[str, _Binary]:
        """Shapes are alike if the first config that was asked for needs the same binaries on both."""
        if (key := canonical(shape)) not in self._kinds:
            with self._probing:
                self._probe = config if self._probe is None else self._probe
                if key not in self._kinds:
                    keys = self._attempt("specialisation", shape, self._probe)
                    self._kinds[key] = keys if keys and isinstance(keys, tuple) else key
        return self._binaries[self._kinds[key]]

    def _attempt(self, method: str, shape: Shape, *args: object) -> Any:
        key, prepare = canonical(shape), (self._info.target, shape, self._info.compile_environment)
        return self._pool.attempt(
            method, *args, timeout_s=self._timeout_s, prepare=prepare, wanted=lambda: key not in self._ended
        )

    @contextlib.contextmanager
    def _counted(self) -> Iterator[None]:
        self._count(1)
        try:
            yield
        finally:
            self._count(-1)

    def _count(self, change: int) -> None:
        with self._changed:
            self._busy += change
            self._changed.notify_all()
