"""Compares our kernels with torch's, from the times that their table rows record and what a call costs on the host."""

from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

import torch

from tuner_kernels.backends import hardware_of
from tuner_kernels.runtime import key_lengths, lookup, plans
from tuner_kernels.runtime.table_file import Row
from tuner_kernels.template import Shape
from tuner_kernels.version import BuiltinTemplate

# On an H100, nearly all near rows were within this factor of the time of a config that was tuned for the shape.
_NEAR_ROW_LOSS = 1.035
# About what one of our calls adds to a layer's host time. Between torch's ops our code runs from cold CPU caches, and
# evicts theirs. It also stands for an ordinary launch, and for the lookup of a prompt length that has no row.
_HOST_US = 100
# A Xeon takes about 1,000 µs to launch one layer of Llama-3-8B. If a single GEMM or attention call runs this long, the
# whole layer probably takes the device longer. A gated GEMM is half a layer, so it must run twice as long.
DEVICE_BOUND_US = 200
# A training step is seldom bound by the host. Its calls pay for our checks, and for an autograd function in Python.
_CHECKS_US, _AUTOGRAD_US = 3, 50

# A prompt is an eager call whose sizes may not repeat. A step is an eager decoding step, whose sizes do.
Mode = Literal["prompt", "step", "compiled"]


class Launch(NamedTuple):
    """A kernel and a shape that a call would run."""

    template: BuiltinTemplate
    shape: Shape
    # The sizes in which a near row may differ, if not the template's own.
    length_keys: Sequence[str] = ()
    # How many times slower the model's own code is than the baseline that the row was timed beside, at least.
    torch_slowdown: float = 1


class _Estimate(NamedTuple):
    row: Row
    exact: bool
    ratio: float  # torch's time over ours


def row_wins(launch: Launch, device: torch.device, mode: Mode, device_bound_us: float) -> bool:
    """Return whether the row that would serve a launch saves more time on the device than it costs on the host.

    Any saving is enough in compiled code. So it is for a call that has a launch plan and takes torch
    `device_bound_us` or more, since the host then has time to spare.
    """

    def wins(found: _Estimate | None) -> bool:
        if found is None or found.ratio <= 1:
            return False
        if mode == "compiled":
            return True
        has_plan = plans.enabled and (found.exact or mode == "step")
        # A longer call than the row's may be no slower, if memory is its limit.
        us = (found.row.us or 0) * min(_relative_work(launch, found.row), 1)
        return (has_plan and us * found.ratio >= device_bound_us) or us * (found.ratio - 1) >= _HOST_US

    return all(map(wins, _estimates(launch, device, mode)))


def training_wins(launches: Sequence[Launch], device: torch.device, mode: Mode) -> bool:
    """Return whether a forward launch and its backward ones, which follow it, save time in sum. Each needs a row."""

    def wins(estimates: Sequence[_Estimate | None]) -> bool:
        saved = []
        for launch, found in zip(launches, estimates, strict=True):
            if found is None or not found.row.us:
                return False
            # A deterministic call would run this row without its atomics, which was not timed.
            if found.row.knobs.get("ATOMIC") and torch.are_deterministic_algorithms_enabled():
                return False
            host_us = 0 if mode == "compiled" else _CHECKS_US if plans.enabled and found.exact else _HOST_US
            # The rows of one step may be for different token counts.
            saved.append(found.row.us * _relative_work(launch, found.row) * (found.ratio - 1) - host_us)
        # Activation checkpointing runs the forward pass again, so a loss there counts twice.
        return sum(saved) + min(saved[0], 0) > (_AUTOGRAD_US if mode != "compiled" else 0)

    return all(map(wins, zip(*(_estimates(launch, device, mode) for launch in launches), strict=True)))


def _estimates(launch: Launch, device: torch.device, mode: Mode) -> Iterator[_Estimate | None]:
    """Yield the estimates from the nearest row and from the row that the lookup picks. None means no usable timing.

    The lookup takes a millisecond, so a caller stops if the nearest row loses.
    """
    template, hardware = launch.template, hardware_of(device)
    shape = _with_defaults(template, launch.shape)
    with lookup.choices_lock:
        index = lookup.index_for(template, hardware)
    exact = index.exact(shape)
    widths = [name for name in template.sizes if name not in (launch.length_keys or template.length_keys)]

    def estimate(row: Row | None) -> _Estimate | None:
        # A ratio says little about another layer's widths, which fill the device's last wave differently.
        if row is None or any(row.shape.get(name, shape[name]) != shape[name] for name in widths):
            return None
        if not (measured := (mode != "compiled" and row.eager_ratio) or row.ratio):
            return None
        return _Estimate(row, row is exact, measured * launch.torch_slowdown / (1 if row is exact else _NEAR_ROW_LOSS))

    yield estimate(exact or next(index.nearest(shape), None))
    yield estimate(key_lengths.uncached_choice(template, shape, hardware).row)


def _relative_work(launch: Launch, row: Row) -> float:
    """Return a launch's arithmetic over that of a row's own shape."""
    # The count may need sample settings too, which no row has.
    flops, shape = launch.template.flops, _with_defaults(launch.template, launch.shape, samples=True)
    return flops(shape) / flops(shape | row.shape) if flops else 1


def _with_defaults(template: BuiltinTemplate, shape: Shape, samples: bool = False) -> Shape:
    keys = template.keys.items()
    return {name: key.default for name, key in keys if key.default is not None and (samples or not key.sample)} | shape
