"""The benchmark worker: the one process that uses a device. It checks configs there, and times those that pass."""

import contextlib
import functools
import gc
import math
import os
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import triton

from tuner import templates
from tuner.backends.base import Call, Device, DeviceInfo
from tuner.backends.triton_hooks import intercepted, main_launch
from tuner.benchmark import host_faults, kernel_errors, timing
from tuner.benchmark.accuracy import AccuracyCheck
from tuner.benchmark.consensus import CHECK_VERSION, ConsensusCheck, ConsensusTemplate, ReferenceOutput
from tuner.benchmark.interface import PeakRates, PeerRounds, RoundTimes
from tuner.benchmark.launch_check import ENOUGH_LAUNCHES, LaunchChecker
from tuner.benchmark.process import report_phase
from tuner.errors import BadInput, HostFault, TimerError, describe_with_causes
from tuner.templates import TemplateSpec
from tuner_db import KernelMetadata, Outcome, Setup, canonical
from tuner_kernels.runtime import launch_options
from tuner_kernels.template import Config, Shape, Template
from tuner_kernels.version import check_version, template_version

# A config this much slower than the best on its first run is not timed again.
_CLEARLY_SLOWER = 1.3
_TRIAL_S, _MAX_TRIAL_SAMPLES = 0.015, 15
# A triton.Config has other defaults for these than a bare launch, so a table always states them.
_PINNED_OPTIONS = ("num_warps", "num_stages")
# The share of the device's memory that a stress test may fill with results which it has yet to check.
_BURST_MEMORY_SHARE = 1 / 8

# The phase in which the default config runs during another config's check.
DEFAULT_PHASE = "run of the default"


class BenchmarkWorker:
    """Runs a template's configs on a device. Call `prepare` for a shape before the methods that take a config."""

    _version: str
    _prepared: tuple[Shape, int, Config | None] | None
    _last_reference: tuple[tuple[Shape, Config], ReferenceOutput] | None

    def __init__(self, kernel: TemplateSpec | None, device: Device) -> None:
        """With no kernel, the device is not opened until `load`, since a program that is being captured may need it."""
        # If this is unset, `torch.compile` in a baseline points it at Inductor's own folder. This worker would then
        # miss the binaries that the compile pool puts in Triton's cache.
        os.environ.setdefault("TRITON_CACHE_DIR", str(host_faults.triton_cache_folder()))
        self._device, self._phase, self._kernel = device, "run", ""
        if kernel is not None:
            self.load(kernel)

    def load(self, kernel: TemplateSpec) -> None:
        """Make this the template that later calls are about."""
        if str(kernel) != self._kernel:
            template = templates.load(kernel)
            if not self._kernel:
                self._info = self._open_device()
            self._use(kernel, template)

    def describe(self) -> tuple[Setup, DeviceInfo, str]:
        """Return what results are stored under, the device's properties, and the version of the accuracy check."""
        info = self._info
        setup = Setup(
            kernel=self._template.name,
            template=self._version,
            device=info.hardware.name,
            variant=info.variant,
            driver=info.driver,
            triton=triton.__version__,
            timing=self._device.timing,
            timer=info.timer,
        )
        return setup, info, self._check_version

    def prepare(self, shape: Shape, seed: int, default_crashes: bool = False, reference: Config | None = None) -> str:
        """Make a shape's inputs and reference output. Return the template's version, which shows if it was edited.

        `reference` is for a `ConsensusTemplate`: the config whose output the others are compared with.
        """
        self._default_crashes = default_crashes
        # Recorded inputs do not depend on the seed.
        seed = 0 if isinstance(self._template, ConsensusTemplate) else seed
        if reference and self._prepared == (shape, seed, None) and isinstance(self._accuracy, ConsensusCheck):
            # The vote has just run this config alone, so the inputs need not be read from disk again.
            self._prepared = None
            self._expect(self._accuracy, shape, reference)
            self._prepared = shape, seed, reference
        if self._prepared != (shape, seed, reference):
            # The last shape's memory is freed before the next one's is taken.
            self._drop_inputs()
            device, hardware = torch.device(self._device.torch_device), self._info.hardware
            with self._checking_memory():
                self._accuracy: AccuracyCheck | ConsensusCheck = (
                    ConsensusCheck(self._template, shape, device)
                    if isinstance(self._template, ConsensusTemplate)
                    else AccuracyCheck(self._template, shape, device, seed, self._info.float64)
                )
            if reference and isinstance(self._accuracy, ConsensusCheck):
                self._expect(self._accuracy, shape, reference)
            self._checker = LaunchChecker(self._accuracy, self._device, self._run_default)
            self._default = launch_options.normalize(self._template.default_for(shape, hardware), hardware)
            self._prepared, self._seed = (shape, seed, reference), seed
        return self._version

    def run_trial(self, config: Config, best_us: float) -> Outcome:
        """Launch a config once and check its output. If that is correct, time it."""
        start, recorder = time.perf_counter(), LaunchRecorder(self._set_phase)
        try:
            self._set_phase("run")
            self._accuracy.guarded_inputs.restore()
            with intercepted(recorder):
                launch = self._checker.launch(self._launcher(config))
            mismatch = self._checker.fault(launch, is_default=config == self._default)
            del launch
            checked = time.perf_counter()
            metadata = recorder.kernel_metadata(config, self._template.host_knobs, self._device)
            metadata.update(self._check_metadata())
            common: dict[str, Any] = {
                "compile_s": recorder.compile_s,
                "check_s": checked - start - recorder.compile_s,
                "kernel_metadata": metadata,
            }
            if mismatch:
                # A wrong kernel may have written over the reference too.
                self._prepared = None
                return Outcome("wrong", "run", mismatch, **common)
            us = self._quick_time(self._launcher(config), best_us)
            return Outcome("ok", "run", us=us, time_s=time.perf_counter() - checked, **common)
        except Exception as error:
            return self._failure(error, config)

    def stress_test(self, config: Config, launches: int) -> Outcome:
        """Check many launches of a config. Those that `time_interleaved` has checked on these inputs count too."""
        checker, name = self._checker, canonical(config)
        try:
            mismatch = checker.faults.get(name)
            if not mismatch and (left := launches - checker.passed[name]) > 0:
                memory = int(_BURST_MEMORY_SHARE * self._info.memory_bytes)
                test = functools.partial(checker.stress_test, self._launcher(config), left)
                # With no room to keep a burst's results, the launches are checked one at a time.
                for room in (memory, 0):
                    with contextlib.suppress(*[torch.OutOfMemoryError] * bool(room)):
                        mismatch = test(room, lambda: self._set_phase("run"))
                        break
        except Exception as error:
            return self._failure(error, config)
        if not mismatch:
            return Outcome("ok", "run")
        self._prepared = None
        message = f"only some launches are wrong, as in a race. In one, {mismatch}"
        return Outcome("wrong", "run", message, kernel_metadata=self._check_metadata())

    def time_interleaved(self, configs: Sequence[Config]) -> RoundTimes | Outcome:
        """Time several configs in alternating rounds. The interpreter checks each launch too, for `stress_test`."""
        try:
            calls = [self._launcher(config) for config in configs]
            for call in calls:
                self._accuracy.guarded_inputs.restore()
                call()
                self._checker.note_changed_inputs()
            schedule = timing.CAPTURED if isinstance(self._template, ConsensusTemplate) else timing.REBENCHMARK
            if self._device.timing == "interpreter":
                calls = list(map(self._checker.checking, map(canonical, configs), calls))
                # It has no clock rate to settle, so launches beyond those that are checked would add nothing.
                schedule = schedule._replace(max_runs=math.ceil(ENOUGH_LAUNCHES / schedule.rounds))
            times = timing.time_interleaved(self._time, calls, schedule)
            self._checker.reset()
            return times
        except Exception as error:
            return self._failure(error)

    def time_with_peers(self, config: Config) -> PeerRounds | Outcome:
        """Time a config in alternating rounds with those of the template's peers that run."""
        try:
            inputs, ours = self._accuracy.inputs, self._launcher(config)
            peers, errors = dict(self._template.peers(*inputs) if self._template.peers else {}), {}
            for name, call in peers.items():
                try:
                    call()
                except Exception as error:
                    errors[name] = describe_with_causes(error)
            working = {name: call for name, call in peers.items() if name not in errors}
            ours()
            self._checker.note_changed_inputs()
            # One call may go by several names.
            calls = {id(call): call for call in working.values()}
            own, *theirs = timing.time_interleaved(self._time, [ours, *calls.values()], timing.PEERS)
            times = dict(zip(calls, theirs, strict=True))
            return PeerRounds(own, {name: times[id(call)] for name, call in working.items()}, errors)
        except BadInput:
            raise
        except Exception as error:
            return self._failure(error)

    def measure_peak_rates(self) -> PeakRates:
        """Time a large matmul and a large copy on the device."""
        with self._checking_memory():
            return timing.measure_peak_rates(self._device)

    def free_memory(self) -> None:
        """Give the memory of the inputs and the reference's output back to the device."""
        self._drop_inputs()
        self._last_reference = None
        if self._device.torch_device != "cpu":
            # The traceback of a failed launch holds tensors in a reference cycle.
            gc.collect()
            torch.get_device_module(self._device.torch_device).empty_cache()

    def _open_device(self) -> DeviceInfo:
        try:
            return self._device.open()
        except RuntimeError as error:
            # This process holds nothing on the device yet.
            if host_faults.DEVICE_MEMORY.search(describe_with_causes(error)):
                raise host_faults.device_is_full() from error
            raise

    def _drop_inputs(self) -> None:
        self._prepared = None
        for name in ("_accuracy", "_checker"):
            vars(self).pop(name, None)

    def _use(self, kernel: TemplateSpec, template: Template) -> None:
        self._kernel, self._template = str(kernel), template
        self._prepared = self._last_reference = None
        if isinstance(template, ConsensusTemplate):
            self._version, self._check_version = template.version, CHECK_VERSION
        else:
            self._version = template_version(template, self._info.hardware.backend)
            self._check_version = check_version(template)

    def _expect(self, check: ConsensusCheck, shape: Shape, reference: Config) -> None:
        """Make the check compare launches with the reference config's output."""
        with self._checking_memory():
            # The output is kept, since a config with a race might not give it again.
            if not (self._last_reference and self._last_reference[0] == (shape, reference)):
                self._last_reference = (shape, reference), check.run_reference(self._launcher(reference))
            check.expect(self._last_reference[1])

    def _launcher(self, config: Config) -> Callable[[], Any]:
        """Return a function that launches the template's kernel with this config."""
        config = launch_options.to_triton(config, triton.__version__)
        return lambda: self._template.launch(dict(config), *self._accuracy.inputs)

    def _run_default(self) -> bool:
        """Launch the default config on fresh inputs, and return whether its result is correct."""
        if self._default_crashes:
            return False
        self._set_phase(DEFAULT_PHASE)
        self._accuracy.guarded_inputs.restore()
        try:
            launch = self._checker.launch(self._launcher(self._default))
            self._device.synchronize()
            correct = not self._checker.output_fault(launch)
        except Exception as error:
            if self._failure(error).status == "crash":
                raise
            correct = False
        self._set_phase("run")
        return correct

    def _check_metadata(self) -> KernelMetadata:
        metadata: KernelMetadata = {"check": self._check_version, "seed": self._seed}
        if isinstance(self._accuracy, ConsensusCheck):
            # There are no inputs for nearby shapes, so export has nothing to check.
            metadata["near"] = []
            if self._accuracy.only_zeros:
                metadata["only_zeros"] = True
        return metadata

    def _quick_time(self, call: Call, best_us: float) -> float:
        samples = self._time(call, 1)
        if samples[0] <= _CLEARLY_SLOWER * best_us:
            samples += self._time(call, min(int(_TRIAL_S * 1e6 / samples[0]), _MAX_TRIAL_SAMPLES - 1))
        return statistics.median(samples)

    def _time(self, call: Call, count: int) -> list[float]:
        self._set_phase("run")
        return self._device.time(call, count, self._checker.reset) if count else []

    def _set_phase(self, phase: str) -> None:
        self._phase = phase
        report_phase(phase)

    def _failure(self, error: Exception, config: Config | None = None) -> Outcome:
        """Turn an exception into the config's outcome. An error of the timer or the host is raised instead."""
        if isinstance(error, HostFault):
            raise error
        if self._device.is_fault(error):
            return Outcome("crash", self._phase, describe_with_causes(error))
        if isinstance(error, TimerError):
            raise TimerError(f"{error}: try the other --timer, and run `tuner doctor`") from error
        self._check_memory(describe_with_causes(error))
        return Outcome("invalid", self._phase, kernel_errors.describe_launch_error(error, config or {}))

    @contextlib.contextmanager
    def _checking_memory(self) -> Iterator[None]:
        """Raise HostFault if the `with` block runs out of device memory because another process holds it."""
        try:
            yield
        except Exception as error:
            self._check_memory(describe_with_causes(error))
            raise

    def _check_memory(self, message: str) -> None:
        """Raise HostFault if the message is of an out-of-memory error that another process caused."""
        if host_faults.OUT_OF_MEMORY.search(message):
            held_by_others, gpu = 0, torch.get_device_module(self._device.torch_device)
            # The CPU has no such query, nor have some of Intel's cards.
            with contextlib.suppress(AttributeError, RuntimeError):
                free, total = gpu.mem_get_info()
                held_by_others = total - free - gpu.memory_reserved()
            host_faults.check_device_memory(message, self._info.memory_bytes, held_by_others)


class LaunchRecorder:
    """Intercepts the Triton launches of one `launch` call, to time their compiles and record what was compiled."""

    def __init__(self, set_phase: Callable[[str], None]) -> None:
        self._set_phase = set_phase
        self._seen_kernels: set[int] = set()
        self._argument_names: set[str] = set()
        self._launches: list[tuple[dict[str, Any], Any]] = []
        self.compile_s = 0.0

    def __call__(self, kernel: Any, kwargs: dict[str, Any], run: Callable[..., Any]) -> Any:
        # Only a kernel's first launch restarts the deadline, or an endless loop of launches would never meet it.
        if id(kernel) not in self._seen_kernels:
            self._seen_kernels.add(id(kernel))
            self._argument_names |= {*kernel.arg_names, *kwargs}
            self._set_phase("compile")
            start = time.perf_counter()
            try:
                compiled = _compile_and_load(run)
            except Exception as error:
                kernel_errors.check_toolchain(error, kernel, lambda: _compile_and_load(run))
                raise
            self.compile_s += time.perf_counter() - start
            self._launches.append((kwargs, compiled))
            self._set_phase("run")
        return run()

    def kernel_metadata(self, config: Config, host_knobs: Sequence[str], device: Device) -> KernelMetadata:
        """Return the main kernel's resource use and launch options, and the knobs that only host code reads."""
        unused = config.keys() - self._argument_names if self._launches else set()
        host = sorted(unused | (config.keys() & set(host_knobs)))
        kwargs, compiled = main_launch(self._launches, config)
        options = {name: kwargs[name] for name in _PINNED_OPTIONS if name in kwargs}
        if compiled is None:
            return {"host": host, "options": options}
        loaded = device.kernel_metadata(compiled)
        # The binary's `num_warps` is no launch option: it also counts the warps that warp specialisation adds.
        options |= {"num_stages": compiled.metadata.num_stages, **loaded.get("options", {})}
        return {"host": host, **loaded, "shared": compiled.metadata.shared, "options": options}


def _compile_and_load(run: Callable[..., Any]) -> Any:
    compiled = run(warmup=True)
    # Reading `run` loads the binary, which on some backends is when native code is made.
    getattr(compiled, "run", None)
    return compiled
