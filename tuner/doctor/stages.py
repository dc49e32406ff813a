"""Runs the stages in order. A stage is skipped if it does not apply, or if one that it needs has failed."""

import contextlib
import functools
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from tuner import backends, templates
from tuner.backends.base import TIMERS, Device
from tuner.backends.intel import device as xpu
from tuner.benchmark.local import LocalSession, open_session
from tuner.benchmark.process import RestartingWorker
from tuner.doctor.report import StageResult
from tuner.doctor.worker import DeviceChecks, HostChecks
from tuner.errors import BadInput, NoDevice, TunerError, describe_error
from tuner.search import space
from tuner.workloads import shapes
from tuner_db import Outcome
from tuner_kernels.runtime import launch_options
from tuner_kernels.template import Config

_TIMEOUT_S = 300
_KERNEL = "gemm"
# The interpreter takes seconds for what a GPU does in microseconds.
_SIZES = {"device": 256, "interpreter": 16}


class _Skipped(Exception):
    """The stage does not apply to this device."""


def run(device: str, on_result: Callable[[StageResult], None]) -> list[StageResult]:
    """Returns every stage's result, and passes each to `on_result` as it ends."""
    results: dict[str, StageResult] = {}
    with contextlib.ExitStack() as stack:
        doctor = Doctor(device, Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="tuner-doctor-"))), stack)
        for name, needs, stage in doctor.stages():
            results[name] = _run_stage(name, stage, [results[each] for each in needs])
            on_result(results[name])
    return list(results.values())


def _run_stage(name: str, stage: Callable[[], str], needs: Sequence[StageResult]) -> StageResult:
    if cause := next((need.failed_stage for need in needs if need.failed_stage), None):
        return StageResult(name, "skipped", f"it needs the stage '{cause}'", failed_stage=cause)
    start = time.monotonic()
    try:
        return StageResult(name, "ok", stage(), time.monotonic() - start)
    except _Skipped as reason:
        return StageResult(name, "skipped", str(reason))
    except Exception as error:
        # A mistyped --device is bad input, and says nothing about the machine.
        if name == "driver" and isinstance(error, BadInput) and not isinstance(error, NoDevice):
            raise
        message = str(error) if isinstance(error, TunerError) else describe_error(error)
        return StageResult(name, "failed", message, time.monotonic() - start, failed_stage=name)


class Doctor:
    """Runs the stages on one device, with all files in `folder`. A stage returns what it found, or raises."""

    def __init__(self, device: str, folder: Path, stack: contextlib.ExitStack) -> None:
        self._wanted, self._folder, self._stack = device, folder, stack
        self._cache, self._table = folder / "cache", folder / "table.py"
        self._environment = {"TRITON_CACHE_DIR": str(self._cache), "TUNER_DB": str(folder / "tuner.db")}
        self._environment |= dict.fromkeys(("TUNER_TABLES", "TUNER_MISSES", "TUNER_ALIASES"), "")
        self._working_timers: list[str] = []

    def stages(self) -> Iterator[tuple[str, Sequence[str], Callable[[], str]]]:
        """Yields each stage's name, the stages that it needs, and its function."""
        yield "driver", (), self.driver
        yield "headers", ("driver",), self.headers
        yield "ocloc", ("headers",), self.ocloc
        for method in TIMERS:
            yield f"{method} timer", ("headers",), functools.partial(self.timer, method)
        # Either timer will do for the rest.
        needs = ("headers",) if self._working_timers else ("events timer",)
        yield "compile pool", needs, self.compile_pool
        yield "check", needs, self.check
        yield "cache hit", ("compile pool", "check"), self.cache_hit
        yield "GRF modes", needs, self.grf_modes
        yield "export", ("check",), self.export
        yield "lookup", ("export",), self.lookup

    def driver(self) -> str:
        """Checks that torch sees the device and computes on it, and starts the worker that later stages use."""
        self._host = RestartingWorker(HostChecks, self._environment)
        self._stack.callback(self._host.close)
        self._device: Device = self._host.call(lambda worker: worker.choose_device(self._wanted), _TIMEOUT_S)
        self._size = _SIZES[self._device.timing]
        self._shape_text = f"m={self._size},n={self._size},k={self._size},dtype=fp16"
        environment = self._device.environment() | self._environment
        self._worker = RestartingWorker(functools.partial(DeviceChecks, self._device), environment)
        self._stack.callback(self._worker.close)
        return self._worker.call(lambda worker: worker.driver(), _TIMEOUT_S)

    def headers(self) -> str:
        """Checks that Triton can build its driver module."""
        return self._on_gpu(lambda worker: worker.headers())

    def ocloc(self) -> str:
        """Checks that a kernel built by Intel's ocloc runs."""
        if not isinstance(self._device, xpu.XpuDevice):
            raise _Skipped("only Intel GPUs use it")
        if xpu.native_builds_disabled():
            raise _Skipped("TRITON_XPU_GEN_NATIVE_CODE turns it off")
        return self._on_gpu(lambda worker: worker.ocloc())

    def timer(self, method: str) -> str:
        """Checks that one timer can time a Triton kernel."""
        found = self._on_gpu(lambda worker: worker.timer(method))
        self._working_timers.append(method)
        return found

    def compile_pool(self) -> str:
        """Checks that a worker with no device compiles a GEMM into Triton's cache."""
        if self._device.timing == "interpreter":
            raise _Skipped("the interpreter compiles nothing")
        session, before = self._session, self._cached_kernels()
        outcome = session.compile_cache.compile(self._shape, self._default)
        if outcome is None:
            # The pool keeps no compiler errors, since the benchmark worker reports them.
            raise TunerError("the pool could not compile the default GEMM config")
        _require_ok(outcome)
        if not (self._cached_kernels() - before):
            raise TunerError("the pool left nothing in Triton's cache")
        return f"it compiled the default GEMM config in {outcome.compile_s:.1f} s"

    def check(self) -> str:
        """Checks that the default GEMM config passes the accuracy check, and notes whether it was compiled again."""
        session, before = self._session, self._cached_kernels()
        outcome = self._trial(self._default)
        self._compiled_twice = self._cached_kernels() - before
        reference = "float64" if session.info.float64 else "fp32"
        return f"a GEMM matches its {reference} reference, and takes {outcome.us:,.1f} us ({session.setup.timer})"

    def cache_hit(self) -> str:
        """Checks that the stage `check` used the binary that the pool compiled."""
        if self._device.timing == "interpreter":
            raise _Skipped("the interpreter compiles nothing")
        if self._compiled_twice:
            names = ", ".join(sorted({path.stem for path in self._compiled_twice}))
            raise TunerError(f"the benchmark worker compiled {names} again")
        return "the benchmark worker loaded the pool's binary"

    def grf_modes(self) -> str:
        """Checks that a GEMM is correct in each GRF mode, and that Triton passed that mode's build flag."""
        if not isinstance(self._device, xpu.XpuDevice):
            raise _Skipped("only Intel GPUs have them")
        found, modes = [], self._session.info.hardware.grf_modes
        # The larger register files allow at most 32 warps.
        config = self._default | {"num_warps": min(self._default["num_warps"], 32)}
        for mode in modes:
            metadata = self._trial(config | {launch_options.GRF_MODE: mode}).kernel_metadata
            if str(metadata["regs"]) != mode:
                raise TunerError(f"a kernel that asked for {mode} registers got the flags for {metadata['regs']}")
            found.append(f"{mode} is correct and spills {metadata['spills']} B")
        return ", ".join(found)

    def export(self) -> str:
        """Checks that a small search and an export work."""
        # The search takes the device's lock, which the session holds.
        self._session.__exit__()
        device, timer = self._device.label, self._session.setup.timer if self._working_timers else None
        self._host.call(lambda worker: worker.search(_KERNEL, self._shape_text, device, timer), _TIMEOUT_S)
        self._host.call(lambda worker: worker.export(self._table, device), _TIMEOUT_S)
        return "a search of two configs gave a table, whose row was checked on nearby shapes"

    def lookup(self) -> str:
        """Checks that an op runs the exported row."""
        # Use a new process, as a user's program would. Opening an XPU in the old one turned on native builds.
        self._worker.interrupt()
        return self._worker.call(lambda worker: worker.lookup(str(self._table), self._size), _TIMEOUT_S)

    @functools.cached_property
    def _session(self) -> LocalSession:
        device = self._device
        if len(self._working_timers) == 1:
            device = backends.with_timer(device, self._working_timers[0])
        session = self._stack.enter_context(open_session(_KERNEL, device, _TIMEOUT_S, 1, self._environment))
        template = templates.load(_KERNEL)
        self._shape = shapes.parse(template, self._shape_text)
        self._default = space.build(template, self._shape, session.info.hardware, {}).default
        return session

    def _on_gpu(self, check: Callable[[DeviceChecks], str]) -> str:
        if self._device.timing == "interpreter":
            raise _Skipped("the interpreter has no use for it")
        return self._worker.call(check, _TIMEOUT_S)

    def _trial(self, config: Config) -> Outcome:
        return _require_ok(self._session.benchmarker(self._shape, seed=0).submit(config).result())

    def _cached_kernels(self) -> set[Path]:
        """Returns the metadata file of each compiled kernel in Triton's cache."""
        return {path for path in self._cache.glob("*/*.json") if not path.name.startswith("__grp__")}


def _require_ok(outcome: Outcome) -> Outcome:
    if outcome.status != "ok":
        raise TunerError(f"{outcome.status} at {outcome.phase}: {outcome.message}")
    return outcome
