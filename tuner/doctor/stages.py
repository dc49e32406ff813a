"""Runs the stages in order. A stage is skipped if it does not apply, or if one that it needs has failed."""

import contextlib
import functools
import os
import subprocess
import sys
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
from tuner.doctor.worker import DeviceChecks
from tuner.errors import BadInput, NoDevice, TunerError, describe_error
from tuner.search import space
from tuner.workloads import shapes
from tuner_db import Outcome, summarize_error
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
    """Each stage returns a line that describes what it found, or raises. All files go into `folder`."""

    def __init__(self, device: str, folder: Path, stack: contextlib.ExitStack) -> None:
        self._wanted, self._folder, self._stack = device, folder, stack
        self._cache, self._table = folder / "cache", folder / "table.py"
        self._environment = {"TRITON_CACHE_DIR": str(self._cache), "TUNER_DB": str(folder / "tuner.db")}
        self._environment |= dict.fromkeys(("TUNER_TABLES", "TUNER_MISSES", "TUNER_ALIASES"), "")
        self._working_timers: list[str] = []

    def stages(self) -> Iterator[tuple[str, Sequence[str], Callable[[], str]]]:
        """Yields each stage's name, the stages that it needs, and its function."""
        yield "driver", (), self.driver
        yield "headers", ("driver",), functools.partial(self._on_gpu, "headers")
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
        self._device: Device = backends.choose_device(self._wanted)
        self._size = _SIZES[self._device.timing]
        self._shape_text = f"m={self._size},n={self._size},k={self._size},dtype=fp16"
        environment = self._device.environment() | self._environment
        self._worker = RestartingWorker(functools.partial(DeviceChecks, self._device), environment)
        self._stack.callback(self._worker.close)
        return self._worker.call(lambda worker: worker.driver(), _TIMEOUT_S)

    def ocloc(self) -> str:
        if not isinstance(self._device, xpu.XpuDevice):
            raise _Skipped("only Intel GPUs use it")
        if xpu.native_builds_disabled():
            raise _Skipped("TRITON_XPU_GEN_NATIVE_CODE turns it off")
        return self._on_gpu("ocloc")

    def timer(self, method: str) -> str:
        found = self._on_gpu("timer", method)
        self._working_timers.append(method)
        return found

    def compile_pool(self) -> str:
        if self._device.timing == "interpreter":
            raise _Skipped("the interpreter compiles nothing")
        bench, before = self._bench, self._cached_kernels()
        outcome = bench.compile_cache.compile(self._shape, self._default)
        if outcome is None:
            # The pool keeps no compiler errors, since the timing worker meets them again.
            raise TunerError("the pool could not compile the default GEMM config")
        _require_ok(outcome)
        if not (self._cached_kernels() - before):
            raise TunerError("the pool left nothing in Triton's cache")
        return f"it compiled the default GEMM config in {outcome.compile_s:.1f} s"

    def check(self) -> str:
        bench, before = self._bench, self._cached_kernels()
        outcome = self._trial(self._default)
        self._compiled_twice = self._cached_kernels() - before
        reference = "float64" if bench.info.float64 else "fp32"
        return f"a GEMM matches its {reference} reference, and takes {outcome.us:,.1f} us ({bench.setup.timer})"

    def cache_hit(self) -> str:
        if self._device.timing == "interpreter":
            raise _Skipped("the interpreter compiles nothing")
        if self._compiled_twice:
            names = ", ".join(sorted({path.stem for path in self._compiled_twice}))
            raise TunerError(f"the timing worker compiled {names} again")
        return "the timing worker loaded the pool's binary"

    def grf_modes(self) -> str:
        if not isinstance(self._device, xpu.XpuDevice):
            raise _Skipped("only Intel GPUs have them")
        found, modes = [], self._bench.info.hardware.grf_modes
        # The larger register files allow at most 32 warps.
        config = self._default | {"num_warps": min(self._default["num_warps"], 32)}
        for mode in modes:
            facts = self._trial(config | {launch_options.GRF_MODE: mode}).kernel_metadata
            if str(facts["regs"]) != mode:
                raise TunerError(f"a kernel that asked for {mode} registers was built with {facts['regs']}")
            found.append(f"{mode} is correct and spills {facts['spills']} B")
        return ", ".join(found)

    def export(self) -> str:
        # The commands below take the device's lock, which the bench holds.
        self._bench.__exit__()
        where = ["--device", self._device.label]
        timer = ["--timer", self._bench.setup.timer] if self._working_timers else []
        self._command("search", "--kernel", _KERNEL, "--shape", self._shape_text, "--trials", "2", *where, *timer)
        printed = self._command("export", "--out", str(self._table), "--allow-interpreter", *where)
        if "unchecked" in printed:
            raise TunerError(f"the row was not checked on other shapes: {printed}")
        return "a search of two configs gave a table, whose row was checked on other shapes"

    def lookup(self) -> str:
        return self._worker.call(lambda worker: worker.lookup(str(self._table), self._size), _TIMEOUT_S)

    @functools.cached_property
    def _bench(self) -> LocalSession:
        device = self._device
        if len(self._working_timers) == 1:
            device = backends.with_timer(device, self._working_timers[0])
        bench = self._stack.enter_context(open_session(_KERNEL, device, _TIMEOUT_S, 1, self._environment))
        template = templates.load(_KERNEL)
        self._shape = shapes.parse(template, self._shape_text)
        self._default = space.build(template, self._shape, bench.info.hardware, {}).default
        return bench

    def _on_gpu(self, method: str, *args: object) -> str:
        if self._device.timing == "interpreter":
            raise _Skipped("the interpreter has no use for it")
        return self._worker.call(lambda worker: getattr(worker, method)(*args), _TIMEOUT_S)

    def _trial(self, config: Config) -> Outcome:
        return _require_ok(self._bench.benchmarker(self._shape, seed=0).submit(config).result())

    def _cached_kernels(self) -> set[Path]:
        """Returns the metadata file of each compiled kernel in Triton's cache."""
        return {path for path in self._cache.glob("*/*.json") if not path.name.startswith("__grp__")}

    def _command(self, *args: str) -> str:
        command = [sys.executable, "-P", "-m", "tuner", *args]
        done = subprocess.run(
            command, env=os.environ | self._environment, capture_output=True, text=True, timeout=_TIMEOUT_S
        )
        if done.returncode:
            raise TunerError(f"`tuner {args[0]}` failed: {summarize_error(done.stderr)}")
        return done.stdout


def _require_ok(outcome: Outcome) -> Outcome:
    if outcome.status != "ok":
        raise TunerError(f"{outcome.status} at {outcome.phase}: {outcome.message}")
    return outcome
