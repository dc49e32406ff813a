"""The timing child: checks configs on the device, and times those that pass."""

import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
import triton

from tuner import templates
from tuner.backends.base import Call, Device, DeviceInfo
from tuner.backends.triton_hooks import intercepted
from tuner.errors import TimerError, describe_with_causes
from tuner.measure import ceilings, turns
from tuner.measure.problem import Problem, poisoned
from tuner.measure.watch import Watch
from tuner_db import Outcome, Setup
from tuner_kernels.runtime import launch_options
from tuner_kernels.template import Config, Shape
from tuner_kernels.version import check_version, template_version

# A config this much slower than the best on its first run is not timed again.
_CLEAR_LOSER = 1.3
_TRIAL_S, _TRIAL_SAMPLES = 0.015, 15


class Runner:
    def __init__(self, kernel: str, device: Device, report: Callable[[str], None]) -> None:
        self._template = templates.load(kernel)
        self._device = device
        self._info = device.open()
        self._version = template_version(self._template, self._info.hardware.backend)
        self._check = check_version(self._template)
        self._report = report
        self._phase = "run"
        self._prepared: tuple[Shape, int] | None = None

    def describe(self) -> tuple[Setup, DeviceInfo, str]:
        """The last is the version of the check: of the inputs, the reference and the tolerance."""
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
        return setup, info, self._check

    def prepare(self, shape: Shape, seed: int) -> str:
        """Returns the template's version, by which the parent notices an edit between two workers."""
        if self._prepared != (shape, seed):
            self._prepared = None
            # The last shape's memory is freed before the next one's is taken.
            for name in ("_problem", "_reset"):
                vars(self).pop(name, None)
            device = torch.device(self._device.torch_device)
            self._problem = Problem(self._template, shape, device, seed, self._info.float64)
            self._prepared, self._seed = (shape, seed), seed
        return self._version

    def measure(self, config: Config, best_us: float) -> Outcome:
        start, watch = time.perf_counter(), Watch(self._enter)
        try:
            self._enter("run")
            self._problem.restore()
            with poisoned(), intercepted(watch):
                result = self._call(config)()
            self._device.synchronize()
            fault = self._problem.fault(result)
            del result
            checked = time.perf_counter()
            spent: dict[str, Any] = {"compile_s": watch.compile_s, "check_s": checked - start - watch.compile_s}
            facts: Any = watch.facts(config, self._template.host_knobs, self._device) | {"check": self._check}
            facts["seed"] = self._seed
            if fault:
                # A wrong kernel may have written over the reference too.
                self._prepared = None
                return Outcome("wrong", "run", fault, kernel_metadata=facts, **spent)
            self._reset = self._problem.restorer()
            us = self._estimate(self._call(config), best_us)
            return Outcome("ok", "run", us=us, time_s=time.perf_counter() - checked, kernel_metadata=facts, **spent)
        except Exception as error:
            return self._failure(error)

    def race(self, configs: Sequence[Config]) -> list[list[float]] | Outcome:
        """Each config's times over rounds in which all of them take a turn."""
        try:
            calls = [self._call(config) for config in configs]
            for call in calls:
                self._problem.restore()
                call()
            self._reset = self._problem.restorer()
            return turns.interleave(self._time, calls, turns.FINAL)
        except Exception as error:
            return self._failure(error)

    def compare(self, config: Config) -> tuple[list[float], dict[str, list[float]], dict[str, str]] | Outcome:
        """Our times and each peer's from one race, and why any peer did not run."""
        try:
            inputs, ours = self._problem.inputs, self._call(config)
            peers, failed = dict(self._template.peers(*inputs) if self._template.peers else {}), {}
            for name, call in peers.items():
                try:
                    call()
                except Exception as error:
                    failed[name] = describe_with_causes(error)
            names = [name for name in peers if name not in failed]
            ours()
            self._reset = self._problem.restorer()
            own, *theirs = turns.interleave(self._time, [ours, *(peers[name] for name in names)], turns.PEERS)
            return own, dict(zip(names, theirs, strict=True)), failed
        except Exception as error:
            return self._failure(error)

    def ceilings(self) -> ceilings.Ceilings:
        return ceilings.measure(self._device)

    def _call(self, config: Config) -> Callable[[], Any]:
        spelled = launch_options.to_triton(config, triton.__version__)
        return lambda: self._template.launch(dict(spelled), *self._problem.inputs)

    def _estimate(self, call: Call, best_us: float) -> float:
        samples = self._time(call, 1)
        if samples[0] <= _CLEAR_LOSER * best_us:
            samples += self._time(call, min(int(_TRIAL_S * 1e6 / samples[0]), _TRIAL_SAMPLES - 1))
        return statistics.median(samples)

    def _time(self, call: Call, count: int) -> list[float]:
        self._enter("run")
        return self._device.time(call, count, self._reset) if count else []

    def _enter(self, phase: str) -> None:
        self._phase = phase
        self._report(phase)

    def _failure(self, error: Exception) -> Outcome:
        if self._device.is_fault(error):
            return Outcome("crash", self._phase, describe_with_causes(error))
        if isinstance(error, TimerError):
            raise TimerError(f"{error}: try the other --timer, and run `tuner doctor`") from error
        return Outcome("invalid", self._phase, describe_with_causes(error))
