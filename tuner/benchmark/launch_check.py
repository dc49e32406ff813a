"""Checks launches of a config: its result against the reference, and the memory around it for stray writes."""

import contextlib
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from tuner.backends.base import Call, Device
from tuner.benchmark.accuracy import AccuracyCheck, nan_filled_allocations, tensors_in
from tuner.benchmark.consensus import ConsensusCheck
from tuner.benchmark.stray_writes import GuardBands, GuardedAllocations, InputBuffer, first_overrun

# A config that fails one launch in ten passes this many with a probability of 0.9^66, which is under 1 in 1,000.
ENOUGH_LAUNCHES = 66
_MAX_BURST_LAUNCHES, _MAX_BURST_S = 11, 1.0


@dataclass(frozen=True)
class Launch:
    """One launch's result, and the memory that must be checked for its stray writes."""

    result: Any
    guards: list[GuardBands]  # around the tensors that it allocated
    written: dict[InputBuffer, Tensor]  # copies of the inputs that it updates in place


class LaunchChecker:
    """Launches configs on one set of inputs, and says what is wrong with a launch.

    `run_default` launches the template's default config and returns whether that worked. It is called only if another
    config writes to an input, to learn which parts of the inputs a correct kernel writes.
    """

    def __init__(
        self, accuracy: AccuracyCheck | ConsensusCheck, device: Device, run_default: Callable[[], bool]
    ) -> None:
        self._accuracy, self._device, self._run_default = accuracy, device, run_default
        self._inputs = accuracy.guarded_inputs
        self._guards_allocations = True
        self._changed: set[InputBuffer] = set()  # by any config so far
        # For each config that `checking` has wrapped, the launches that passed, and the first fault.
        self.passed: Counter[str] = Counter()
        self.faults: dict[str, str] = {}
        self._unchecked: tuple[str, Launch] | None = None

    def launch(self, call: Call) -> Launch:
        """Launch once, with new tensors filled with NaN and placed between guard bands. It does not wait."""
        allocations = GuardedAllocations(torch.device(self._device.torch_device))
        try:
            with nan_filled_allocations(), allocations if self._guards_allocations else contextlib.nullcontext():
                return Launch(call(), allocations.guards, {})
        except RuntimeError as error:
            # Guarded memory cannot be resized, and `storage.resize_` is no torch op that could be intercepted.
            if not (self._guards_allocations and "not resizable" in str(error)):
                raise
        self._guards_allocations = False
        self._inputs.restore()
        return self.launch(call)

    def fault(self, launch: Launch, is_default: bool = False) -> str | None:
        """Describe what is wrong with the latest launch, or return None if it is correct."""
        self._device.synchronize()
        return self.output_fault(launch) or self._input_fault(launch.result, is_default)

    def output_fault(self, launch: Launch) -> str | None:
        """Like `fault`, but without judging what the launch wrote into its inputs."""
        return first_overrun(launch.guards) or self._inputs.overrun() or self._accuracy.mismatch(launch.result)

    def note_changed_inputs(self) -> None:
        """Note which inputs have changed, so that `reset` restores them from now on."""
        self._changed.update(self._inputs.changed())

    def reset(self) -> None:
        """Restore the inputs that launches change. If `checking` made the last launch, check that first."""
        if self._unchecked:
            (name, launch), self._unchecked = self._unchecked, None
            if fault := self.fault(launch):
                self.faults.setdefault(name, fault)
                self._inputs.restore()
            self.passed[name] += not fault
        for buffer in self._changed:
            buffer.restore()

    def checking(self, name: str, call: Call) -> Call:
        """Wrap a call so that its launches are checked while it is timed. The check runs in `reset`, untimed."""

        def launch_and_keep() -> object:
            if self.passed[name] >= ENOUGH_LAUNCHES or name in self.faults:
                return call()
            self._unchecked = name, (launch := self.launch(call))
            return launch.result

        return launch_and_keep

    def stress_test(self, call: Call, launches: int, memory_bytes: int, heartbeat: Call) -> str | None:
        """Check many launches, in bursts that run back to back. Return the first fault.

        A burst keeps at most `memory_bytes` of results, and calls `heartbeat` before it starts.
        """
        self._inputs.restore()
        start, first = time.perf_counter(), self.launch(call)
        queued = time.perf_counter()
        self._device.synchronize()
        # A kernel that takes longer to run than to launch keeps the queue full by itself.
        needs_delay, launch_s = time.perf_counter() - queued < queued - start, time.perf_counter() - start
        passed = _copy(first.result)
        if fault := self.fault(first):
            return fault
        kept = [*tensors_in(passed), *(buffer.live for buffer in self._changed)]
        size = sum(guard.nbytes for guard in first.guards) + sum(x.nbytes for x in kept)
        burst = max(int(min(_MAX_BURST_LAUNCHES, memory_bytes / (size + 1), _MAX_BURST_S / launch_s)), 1)
        del first
        for done in range(1, launches, burst):
            heartbeat()
            if needs_delay and burst > 1:
                self._device.delay_queue()
            if fault := self._burst_fault(call, min(burst, launches - done), passed):
                return fault
        return None

    def _burst_fault(self, call: Call, count: int, passed: Any) -> str | None:
        launches = []
        for _ in range(count - 1):
            self.reset()
            launch = self.launch(call)
            # The next launch may overwrite both the result and the inputs, so they are copied.
            written = {buffer: buffer.live.clone() for buffer in self._inputs.judged(self._changed)}
            launches.append(Launch(_copy(launch.result), launch.guards, written))
        self.reset()
        launches.append(self.launch(call))
        self._device.synchronize()
        if fault := first_overrun(guard for launch in launches for guard in launch.guards) or self._inputs.overrun():
            return fault
        for launch in launches:
            mismatch = self._accuracy.mismatch_of_repeat(launch.result, passed)
            if fault := mismatch or self._inputs.stray_write(launch.written):
                return fault
        return self._input_fault(launches[-1].result)

    def _input_fault(self, result: Any, is_default: bool = False) -> str | None:
        inputs, changed = self._inputs, self._inputs.changed()
        self._changed.update(changed)
        written = {buffer: buffer.live for buffer in inputs.judged(changed)}
        if written and not inputs.knows_writable:
            written = {buffer: live.clone() for buffer, live in written.items()}
            if is_default or self._run_default():
                inputs.allow_default_writes()
            else:
                inputs.allow_returned(result)
            inputs.restore()
        return inputs.stray_write(written)


def _copy(result: Any) -> Any:
    return pytree.tree_map_only(Tensor, torch.clone, result)
