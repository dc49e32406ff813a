"""The timing child: checks configs on the device, and times those that pass."""

import random
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import triton

from tuner import templates
from tuner.devices.base import Call, Device, DeviceInfo
from tuner.errors import with_causes
from tuner.measure import ceilings
from tuner.measure.launches import intercepted, main_launch
from tuner.measure.problem import Problem, poisoned
from tuner_db import Outcome, Setup
from tuner_kernels.fingerprint import digest, fingerprint
from tuner_kernels.template import Config, Shape
from tuner_kernels.vendors import grf

# A config this much slower than the best on its first run is not timed again.
_CLEAR_LOSER = 1.3
_TRIAL_S, _TRIAL_SAMPLES = 0.015, 15
# A run this short is mostly its cache wipe, and never nears the power limit.
_LIGHT_US, _LIGHT_RUNS = 100, 80
_OPTIONS = ("num_warps", "num_stages")


class _Pace(NamedTuple):
    rounds: int
    turn_s: float
    most_runs: int
    settling: float  # the share of a turn that does not count

    def runs(self, us: float) -> int:
        return min(int(self.turn_s * 1e6 / us) + 1, self.most_runs if us > _LIGHT_US else _LIGHT_RUNS)


# A power-limited card takes about 100 ms to find a kernel's own clocks. Finalists get that long, since the fastest
# in sustained use is wanted. Peers take short turns, so that all run at the same clocks.
_FINAL = _Pace(rounds=7, turn_s=0.12, most_runs=1000, settling=0.5)
_PEERS = _Pace(rounds=9, turn_s=0.025, most_runs=80, settling=0.0)


class Runner:
    def __init__(self, kernel: str, device: Device, report: Callable[[str], None]) -> None:
        self._template = templates.load(kernel)
        self._version = fingerprint(self._template)
        self._check = digest((self._template.inputs, self._template.reference, self._template.tolerance))
        self._device = device
        self._info = device.open()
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
            self._prepared = shape, seed
        return self._version

    def measure(self, config: Config, best_us: float) -> Outcome:
        start, watch = time.perf_counter(), _Watch(self._enter)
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
            facts = watch.facts(config, self._template.host_knobs, self._device) | {"check": self._check}
            if fault:
                # A wrong kernel may have written over the reference too.
                self._prepared = None
                return Outcome("wrong", "run", fault, facts=facts, **spent)
            self._reset = self._problem.restorer()
            us = self._estimate(self._call(config), best_us)
            return Outcome("ok", "run", us=us, time_s=time.perf_counter() - checked, facts=facts, **spent)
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
            return self._interleave(calls, _FINAL)
        except Exception as error:
            return self._failure(error)

    def compare(self, config: Config) -> tuple[float, dict[str, float], dict[str, str]] | Outcome:
        """Our time and each peer's from one race, and why any peer did not run."""
        try:
            inputs, ours = self._problem.inputs, self._call(config)
            peers, failed = dict(self._template.peers(*inputs) if self._template.peers else {}), {}
            for name, call in peers.items():
                try:
                    call()
                except Exception as error:
                    failed[name] = with_causes(error)
            names = [name for name in peers if name not in failed]
            ours()
            self._reset = self._problem.restorer()
            own, *theirs = map(statistics.median, self._interleave([ours, *(peers[name] for name in names)], _PEERS))
            return own, dict(zip(names, theirs, strict=True)), failed
        except Exception as error:
            return self._failure(error)

    def ceilings(self) -> ceilings.Ceilings:
        return ceilings.measure(self._device)

    def _call(self, config: Config) -> Callable[[], Any]:
        spelled = grf.spelled(config, triton.__version__)
        return lambda: self._template.launch(dict(spelled), *self._problem.inputs)

    def _estimate(self, call: Call, best_us: float) -> float:
        samples = self._time(call, 1)
        if samples[0] <= _CLEAR_LOSER * best_us:
            samples += self._time(call, min(int(_TRIAL_S * 1e6 / samples[0]), _TRIAL_SAMPLES - 1))
        return statistics.median(samples)

    def _interleave(self, calls: Sequence[Call], pace: _Pace) -> list[list[float]]:
        """In each round every call takes a turn of several runs."""
        runs = [pace.runs(self._time(call, 1)[0]) for call in calls]
        times: list[list[float]] = [[] for _ in calls]
        chance = random.Random(0)
        # The first round is dropped: a card that comes from rest runs faster than it can keep up.
        for _ in range(1 + pace.rounds):
            for index in chance.sample(range(len(calls)), len(calls)):
                turn = self._time(calls[index], runs[index])
                times[index].append(statistics.median(turn[int(len(turn) * pace.settling) :]))
        return [own[1:] for own in times]

    def _time(self, call: Call, count: int) -> list[float]:
        self._enter("run")
        return self._device.time(call, count, self._reset) if count else []

    def _enter(self, phase: str) -> None:
        self._phase = phase
        self._report(phase)

    def _failure(self, error: Exception) -> Outcome:
        return Outcome("crash" if self._device.is_fault(error) else "invalid", self._phase, with_causes(error))


class _Watch:
    """Follows one `launch`: tells its compiling from its running, and notes what reached Triton."""

    def __init__(self, enter: Callable[[str], None]) -> None:
        self._enter = enter
        self._seen: set[int] = set()
        self._names: set[str] = set()
        self._launches: list[tuple[dict[str, Any], Any]] = []
        self.compile_s = 0.0

    def __call__(self, kernel: Any, kwargs: dict[str, Any], run: Callable[..., Any]) -> Any:
        # Only a kernel's first launch restarts the deadline, or an endless loop of launches would never meet it.
        if id(kernel) not in self._seen:
            self._seen.add(id(kernel))
            self._names |= {*kernel.arg_names, *kwargs}
            self._enter("compile")
            start = time.perf_counter()
            compiled = run(warmup=True)
            # Reading `run` loads the binary, which on some backends is when native code is made.
            getattr(compiled, "run", None)
            self.compile_s += time.perf_counter() - start
            self._launches.append((kwargs, compiled))
            self._enter("run")
        return run()

    def facts(self, config: Config, host_knobs: Sequence[str], device: Device) -> dict[str, Any]:
        """Which knobs are the host's, and the main kernel's usage and compile options."""
        unseen = config.keys() - self._names if self._launches else set()
        facts: dict[str, Any] = {"host": sorted(unseen | (config.keys() & set(host_knobs)))}
        kwargs, compiled = main_launch(self._launches, config)
        if compiled is None:
            return facts | {"options": {name: kwargs[name] for name in _OPTIONS if name in kwargs}}
        loaded = device.facts(compiled)
        options = {name: getattr(compiled.metadata, name) for name in _OPTIONS} | loaded.get("options", {})
        return facts | loaded | {"shared": compiled.metadata.shared, "options": options}
