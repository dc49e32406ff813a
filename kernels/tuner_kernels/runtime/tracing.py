"""Traces an op's host code without launching anything, and generates its plan: a function that only launches."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._C._dynamo import guards

from tuner_kernels.common.operands import recorder
from tuner_kernels.hardware import Hardware
from tuner_kernels.runtime import direct_launch, key_lengths, lookup
from tuner_kernels.runtime.symbols import NotTraceableError, Program, concrete
from tuner_kernels.runtime.traced_tensor import Buffer, TracedTensor
from tuner_kernels.template import Config, Shape, Template

T = TypeVar("T")
Plan = Callable[[tuple[Any, ...]], Any]

device_count = functools.cache(torch.accelerator.device_count)


class Trace:
    """The guards, allocations and launches of one call of an op."""

    def __init__(self, arguments: int) -> None:
        self.program = Program()
        self.program.guards["".join(f"v{index}, " for index in range(arguments)) + "= values"] = None
        self.body: list[str] = []
        self._allocations: list[Buffer] = []
        self._device: torch.device | None = None

    def argument(self, index: int, value: Any, grows: bool, axis: int | None) -> Any:
        """Return an argument to trace with. A growing int, or a growing axis and the outer strides, are symbols."""
        name, symbol = f"v{index}", self.program.symbol
        if not isinstance(value, Tensor):
            return symbol(name, value) if grows and type(value) is int else value
        sizes: list[Any] = list(value.shape)
        strides: list[Any] = list(value.stride())
        if axis is not None:
            self.program.guards[f"{name}_strides = {name}.stride()"] = None
            sizes[axis] = symbol(f"{name}.shape[{axis}]", sizes[axis])
            strides[:-1] = [symbol(f"{name}_strides[{at}]", each) for at, each in enumerate(strides[:-1])]
        buffer = Buffer(name, tuple(sizes), tuple(strides), value.dtype, value.device, value.data_ptr() % 16)
        return TracedTensor.of(self, buffer)

    def allocate(self, sizes: Any, strides: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
        """Record a new tensor. The plan allocates it only if it is used."""
        self._allocations.append(Buffer(f"new{len(self._allocations)}", tuple(sizes), strides, dtype, device))
        return TracedTensor.of(self, self._allocations[-1])

    def copy(self, x: TracedTensor, method: str, args: tuple[Any, ...], layout: Tensor) -> Tensor:
        """Record a call of a tensor's method that returns a copy with this layout."""
        name = f"copy{len(self.body)}"
        self.body.append(f"{name} = {self.tensor(x)}.{method}(*{self.program.source_of(args)})")
        return TracedTensor.of(self, Buffer(name, layout.shape, layout.stride(), layout.dtype, x.device))

    def config_for(self, template: Template, shape: Shape, hardware: Hardware) -> Config:
        """Return a shape's config. The plan looks it up and counts the call too, so it follows any change of tables."""
        program, config = self.program, key_lengths.choice_for(template, concrete(shape), hardware).config
        key = program.source_of(key_lengths.cache_key(template, shape, hardware))
        find = program.call(key_lengths.choice_for, template, shape, hardware)
        program.guards[f"choice = {program.source_of(lookup.choices)}.get({key}) or {find}"] = None
        known = program.source_of(config)
        program.require(f"choice.config is {known} or choice.config == {known}")
        flush = program.source_of(lookup.flush_calls)
        self.body += ["choice.calls += 1", f"if choice.calls >= choice.next_flush: {flush}(choice)"]
        return config

    def __call__(self, kernel: Any, programs: Any, device: torch.device, loads: str, /, **arguments: Any) -> None:
        """Record a kernel's launch."""
        if device.type == "meta" or self._device not in (None, device):
            raise NotTraceableError("a plan launches on one real device")
        self._device = device
        self.body += direct_launch.statements(self, kernel, programs, device, loads, arguments)

    def address(self, x: TracedTensor) -> str:
        """Return an expression for a tensor's address."""
        x.buffer.used = True
        return f"{x.buffer.name}.data_ptr()" + (f" + {x.offset * x.element_size()}" if x.offset else "")

    def tensor(self, x: TracedTensor, any_layout: bool = False) -> str:
        """Return an expression for a tensor, or with `any_layout` for one that has its address and dtype."""
        buffer = x.buffer
        buffer.used = True
        if not x.offset and (any_layout or (x.sizes, x.strides) == (buffer.sizes, buffer.strides)):
            buffer.layout_used |= not any_layout
            return buffer.name
        layout = f"{self.program.source_of(x.sizes)}, {self.program.source_of(x.strides)}"
        return f"{buffer.name}.as_strided({layout}, {buffer.name}.storage_offset() + {x.offset})"

    def plan(self, result: Any) -> Plan:
        """Return the plan of a call that has been traced to this result."""
        if (device := self._device) is None:
            raise NotTraceableError("nothing was launched")
        returned, program = self._result(result), self.program
        # Inductor's allocator takes a third of the time of `torch.empty`. It allocates on the current device.
        empty = getattr(guards, f"_empty_strided_{device.type}")
        used = [each for each in self._allocations if each.used]
        body = [f"{each.name} = {program.call(empty, each.sizes, each.strides, each.dtype)}" for each in used]
        plan = program.build([*body, *self.body, f"return {returned}"])
        return plan if device.index is None or device_count() == 1 else _on_device(plan, device.index)

    def _result(self, x: Any) -> str:
        if isinstance(x, tuple):
            return f"({''.join(f'{self._result(each)}, ' for each in x)})"
        if not isinstance(x, TracedTensor):
            return self.program.source_of(x)
        buffer = x.buffer
        if buffer in self._allocations and not buffer.layout_used and x.numel() == torch.Size(buffer.sizes).numel():
            # Allocating it in the shape that is returned saves making a view.
            buffer.sizes, buffer.strides = tuple(x.sizes), x.strides
        return self.tensor(x)


def config_for(template: Template, shape: Shape, hardware: Hardware) -> Config:
    """Return the config to run a shape with, and count the call, or have the plan count it."""
    if isinstance(trace := recorder.get(), Trace):
        return trace.config_for(template, shape, hardware)
    choice = key_lengths.choice_for(template, shape, hardware)
    choice.calls += 1
    if choice.calls >= choice.next_flush:
        lookup.flush_calls(choice)
    return choice.config


def setting(read: Callable[..., T], *args: Any) -> T:
    """Return `read(*args)`, a global setting that host code depends on. A plan runs only while it is unchanged."""
    value = read(*args)
    if isinstance(trace := recorder.get(), Trace):
        trace.program.require(f"{trace.program.call(read, *args)} == {trace.program.source_of(value)}")
    return value


def _on_device(plan: Plan, index: int) -> Plan:
    current_device = torch._C._accelerator_getDeviceIndex

    def run(values: tuple[Any, ...]) -> Any:
        if current_device() == index:
            return plan(values)
        with torch.accelerator.device_index(index):
            return plan(values)

    return run
