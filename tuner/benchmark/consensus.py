"""Checks a kernel that has no reference function, by comparing all that a config writes with a reference config.

search/vote.py chooses the reference config: one that most of the kernel's configs agree with.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tuner.backends.base import Call
from tuner.benchmark.accuracy import ExpectedOutput, Limits, rounding_error
from tuner.benchmark.stray_writes import GuardedInputs, InputBuffer, as_numbers, same_bits
from tuner_db import canonical
from tuner_kernels import Hardware
from tuner_kernels.runtime.launch_options import LAUNCH_OPTIONS
from tuner_kernels.template import Config, Shape, Template

CHECK_VERSION = "consensus-1"
# How the message starts when a config's only fault is that its output differs from the other config's.
DISAGREES = "it disagrees with the other configs on"

_MAX_LIMIT = 0.5


@dataclass(frozen=True, kw_only=True, eq=False)
class ConsensusTemplate(Template):
    """A template with recorded inputs and no reference.

    `inputs` gives a flat tensor for each storage, and may add other values after them. `launch` returns those tensors.
    Its default and its `picks` are the configs that vote.
    """

    version: str
    shapes: Sequence[Shape]  # those that have inputs
    input_names: Callable[[Shape], Sequence[str]]
    is_listed: Callable[[Shape, Config], bool]  # whether the program itself may run this config
    own_configs: Callable[[Shape, Hardware], list[Config]]  # the listed configs, as the search space spells them
    # Whether the kernel may round fp32 operands to TF32, which has the precision of fp16.
    uses_dot: bool
    reference: Callable[..., Any] = NotImplemented

    def __post_init__(self) -> None:
        # The base's rules are for templates that people write. A kernel's arguments may differ only in letter case.
        pass


@dataclass(frozen=True)
class ReferenceOutput:
    """What one launch wrote, by the position of each input. It is kept in host memory, safe from stray writes."""

    written: dict[int, Tensor]
    halved: list[int]  # the inputs that are only outputs, and so start at half their recorded values


class ConsensusCheck:
    """Holds a shape's inputs, and compares each launch with the output given to `expect`. With none, any passes."""

    def __init__(self, template: ConsensusTemplate, shape: Shape, device: torch.device) -> None:
        self.guarded_inputs = GuardedInputs(template, lambda: tuple(template.inputs(shape, device)), device)
        self.inputs = self.guarded_inputs.values
        self._buffers = self.guarded_inputs.buffers
        self._names = [f"argument {name}" for name in template.input_names(shape)]
        self.guarded_inputs.name_inputs(self._names)
        self._dtypes = [buffer.dtype for buffer in self._buffers]
        if template.uses_dot and device.type != "cpu":
            self._dtypes.append(torch.float16)
        self._expected: list[Tensor] | None = None
        # Whether the reference config wrote nothing but zeros, which a wrong config would match too.
        self.only_zeros = False

    def run_reference(self, launch: Call) -> ReferenceOutput:
        """Run the reference config, and find out which inputs it only writes.

        An output from `torch.empty` may hold the right answer from an earlier call, which would hide an element that a
        config leaves unwritten. Halving it prevents that, and keeps zeros for configs that accumulate into it.
        """
        self._run(launch, [])
        first = [buffer.live.clone() for buffer in self._buffers]
        floats = [buffer for buffer in self._buffers if _is_float(buffer.dtype)]
        halved = [buffer for buffer in floats if self._only_written(buffer, launch, first)]
        self._run(launch, halved)
        changed = {*self.guarded_inputs.changed(), *halved}
        written = {buffer.position: buffer.live.to("cpu", copy=True) for buffer in changed}
        return ReferenceOutput(written, [buffer.position for buffer in halved])

    def expect(self, output: ReferenceOutput) -> None:
        """Compare later launches with this output."""
        self._expected = []
        for buffer in self._buffers:
            if buffer.position in output.halved:
                buffer.saved = _halved(buffer)
            self._expected.append(output.written.get(buffer.position, buffer.saved).to(buffer.live.device))
        self.only_zeros = not any(_wrote_a_value(self._buffers[at], self._expected[at]) for at in output.written)
        self.guarded_inputs.restore()

    def mismatch(self, result: Sequence[Tensor]) -> str | None:
        """Describe how a launch's result differs from the reference config's, or return None if it agrees."""
        return self._difference(result, self._expected) if self._expected else None

    def mismatch_of_repeat(self, result: Sequence[Tensor], passed: Sequence[Tensor]) -> str | None:
        """Like `mismatch`, but first compare with a result that has passed, which is far cheaper if they are equal."""
        return None if all(map(same_bits, result, passed)) else self.mismatch(result)

    def _run(self, launch: Call, halved: Iterable[InputBuffer]) -> None:
        self.guarded_inputs.restore()
        for buffer in halved:
            buffer.live.copy_(_halved(buffer))
        launch()

    def _only_written(self, buffer: InputBuffer, launch: Call, expected: list[Tensor]) -> bool:
        """Return whether the kernel writes to this input, and gives the same result whatever that held before."""
        if torch.equal(half := _halved(buffer), buffer.saved):
            return False
        self._run(launch, [buffer])
        if not (written := buffer.live != half).any():
            return False
        buffer.live.copy_(torch.where(written, buffer.live, buffer.saved))
        return not self._difference([each.live for each in self._buffers], expected)

    def _difference(self, result: Sequence[Tensor], expected: Sequence[Tensor]) -> str | None:
        for name, buffer, tensor, wanted in zip(self._names, self._buffers, result, expected, strict=True):
            if torch.equal(actual := tensor.view(wanted.dtype), wanted):
                continue
            # What neither config wrote may be uninitialised, and must not set the scale of the errors.
            written = (actual != buffer.saved) | (wanted != buffer.saved)
            actual, wanted, limits = actual[written], wanted[written], None
            if _is_float(buffer.dtype):
                actual, wanted = as_numbers(actual, buffer.dtype), as_numbers(wanted, buffer.dtype)
                limits = agreement_limits(buffer.dtype, self._dtypes)
            found = ExpectedOutput(wanted, None, limits).mismatch(actual)
            if found:
                # The rest of the message gives an index among the written elements, which would mislead.
                return f"{DISAGREES} {name}: {found.partition(';')[0]}"
        return None


def kernel_arguments(config: Config) -> str:
    """Return a config's block sizes and other arguments as text, without launch options such as `num_warps`."""
    return canonical({name: value for name, value in config.items() if name not in LAUNCH_OPTIONS})


def agreement_limits(output: torch.dtype, others: Iterable[torch.dtype]) -> Limits:
    """Return how far two correct results may differ: twice the rounding error of the least precise dtype in use.

    8-bit operands do not count, since kernels compute with them in a wider type.
    """
    floats = [dtype for dtype in others if dtype.is_floating_point and dtype.itemsize > 1]
    worst = min(2 * max(map(rounding_error, [output, *floats])), _MAX_LIMIT)
    return worst, worst / 4


def _is_float(dtype: torch.dtype) -> bool:
    # torch cannot compute with packed fp4, so that is compared bit for bit.
    return dtype.is_floating_point and "float4" not in str(dtype)


def _wrote_a_value(buffer: InputBuffer, after: Tensor) -> bool:
    """Return whether a launch changed any element of an input to something other than zero."""
    values = as_numbers(after, buffer.dtype) if _is_float(buffer.dtype) else after
    return bool(((after != buffer.saved) & (values != 0)).any())


def _halved(buffer: InputBuffer) -> Tensor:
    """Return the bits of half an input's values."""
    return (as_numbers(buffer.saved, buffer.dtype) / 2).to(buffer.dtype).view(buffer.saved.dtype)
