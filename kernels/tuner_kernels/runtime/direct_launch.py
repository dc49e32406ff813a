"""Generates a plan's call of a compiled kernel's own launcher, which skips the binder and cache of `JITFunction.run`.

With `tensor_maps.py`, this is all that plans assume of Triton. It holds for `_KNOWN_VERSIONS`, on NVIDIA and Intel.
"""

import dataclasses
import functools
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import torch
import triton
from triton.runtime import jit

from tuner_kernels.common.math import INTERPRETED
from tuner_kernels.common.operands import descriptor, with_scratch
from tuner_kernels.runtime import tensor_maps
from tuner_kernels.runtime.interception import unhooked_jit_runs
from tuner_kernels.runtime.launch_options import version_of
from tuner_kernels.runtime.symbols import NotTraceableError, Symbol, concrete
from tuner_kernels.runtime.traced_tensor import TracedTensor

if TYPE_CHECKING:
    from tuner_kernels.runtime.tracing import Trace

_KNOWN_VERSIONS = ((3, 6), (3, 7), (3, 8), (3, 9))
# AMD's backend also specialises on the size of a tensor's storage, which is not in a plan's key.
_KNOWN_BACKENDS = ("cuda", "xpu")

_JIT_GLOBALS = vars(jit)


def is_supported() -> bool:
    """Return whether this Triton's launcher is known. The interpreter has none, and would gain nothing from plans."""
    return not INTERPRETED and version_of(triton.__version__)[:2] in _KNOWN_VERSIONS


def is_hooked() -> bool:
    """Return whether a profiler, a debugging mode or a patch of `JITFunction.run` needs to see every launch."""
    knobs, run = triton.knobs.runtime, jit.JITFunction.run
    enter, leave = knobs.launch_enter_hook, knobs.launch_exit_hook
    return bool(
        getattr(enter, "calls", enter)
        or getattr(leave, "calls", leave)
        or knobs.debug
        or knobs.add_stages_inspection_hook
        or triton.knobs.compilation.instrumentation_mode
        # The hook of `pin_all` leaves our kernels alone.
        or getattr(unhooked_jit_runs.get(run, run), "__globals__", None) is not _JIT_GLOBALS
    )


def load(compiled: Any) -> Any:
    """Load a compiled kernel on the current device, and return its launcher. Raise OutOfResources if it cannot run."""
    launcher = compiled.run
    # After a failure, Triton replaces the launcher with a function that raises the error again.
    return launcher() if isinstance(launcher, functools.partial) else launcher


def statements(
    trace: "Trace", kernel: Any, programs: Any, device: torch.device, loads: str, arguments: dict[str, Any]
) -> list[str]:
    """Compile and load the kernel for a traced launch, add its guards, and return the statements that launch it."""
    program = trace.program
    grid = program.source_of(programs)
    if INTERPRETED:
        keywords = ", ".join(f"{name}={_source(trace, value)}" for name, value in arguments.items())
        return [f"{program.source_of(kernel)}.run(grid=({grid},), warmup=False, {keywords})"]

    driver = triton.runtime.driver.active
    if (backend := driver.get_current_target().backend) not in _KNOWN_BACKENDS:
        raise NotTraceableError(f"the launcher of the {backend} backend is not known")
    program.require(f"{program.source_of(triton.runtime.driver)}.active is {program.source_of(driver)}")
    program.require(f"not {program.source_of(kernel)}.pre_run_hooks")
    if kernel.pre_run_hooks:
        raise NotTraceableError("the kernel has a hook")
    values = [arguments.get(each.name, each.default) for each in kernel.params]
    for parameter, value in zip(kernel.params, values, strict=True):
        _guard_specialization(value, parameter.is_constexpr, not parameter.do_not_specialize, backend)
    compiled = kernel.run(grid=(1,), warmup=True, **{name: _example(value) for name, value in arguments.items()})
    compiled = compiled.result() if hasattr(compiled, "result") else compiled
    launcher = load(compiled)
    # A kernel has this metadata if its descriptors become TMA's, with an entry for each of them in order.
    if maps := backend == "cuda" and [*(getattr(compiled.metadata, "tensordesc_meta", None) or ())]:
        launcher = tensor_maps.without_encoding(launcher)
    passed = ", ".join(
        _encoded(trace, value, maps.pop(0)) if maps and _is_descriptor(value) else _source(trace, value)
        for value in values
    )
    needs_scratch = loads == "descriptors" and getattr(compiled.metadata, "global_scratch_size", 0) > 0
    launch = program.call(with_scratch, launcher, device) if needs_scratch else program.source_of(launcher)
    # Intel's driver makes a Stream object on each call. Inductor passes this function's result to the same launcher.
    raw_stream = torch._C._xpu_getCurrentRawStream if device.type == "xpu" else driver.get_current_stream  # type: ignore[attr-defined,unused-ignore]
    stream = program.call(raw_stream, driver.get_current_device())
    handles = ", ".join(map(program.source_of, (compiled.function, compiled.packed_metadata)))
    # Triton unloads a binary when its CompiledKernel is freed, so the plan holds that too.
    keep = program.source_of(compiled)
    return [keep, f"{launch}({grid}, 1, 1, {stream}, {handles}, None, None, None, {passed})"]


def _guard_specialization(value: Any, is_constexpr: bool, specialized: bool, backend: str) -> None:
    """Add guards under which Triton would choose the same binary for other values of the symbols in an argument."""
    if isinstance(value, tuple):
        for each in value:
            _guard_specialization(each, is_constexpr, True, backend)
    elif _is_descriptor(value) and backend == "xpu":
        for size in value.shape:
            if isinstance(size, Symbol):
                size.guard("{} % 2 == 0", size.value % 2 == 0)
                size.guard("{} % 4 == 0", size.value % 4 == 0)
    elif isinstance(value, Symbol) and is_constexpr:
        value.guard(f"{{}} == {value.value}", True)
    elif isinstance(value, Symbol):
        value.guard("-2**31 <= {} < 2**31", -(2**31) <= value.value < 2**31)
        if specialized:
            value.guard("{} == 1", value.value == 1)
            value.guard("{} % 16 == 0", value.value % 16 == 0)


def _example(value: Any) -> Any:
    """Return an argument for which Triton compiles the same binary as for the real one."""
    if isinstance(value, TracedTensor):
        return SimpleNamespace(dtype=value.dtype, data_ptr=value.data_ptr)
    if _is_descriptor(value):
        return descriptor(concrete(vars(value)), _example(value.base), type(value))
    return concrete(value)


def _source(trace: "Trace", value: Any) -> str:
    """Return an expression for an argument. Given an address, NVIDIA's launcher skips a query of the driver."""
    if isinstance(value, TracedTensor):
        return trace.tensor(value) if INTERPRETED else trace.address(value)
    if _is_descriptor(value):
        make, fields, kind = map(trace.program.source_of, (descriptor, _fields(value), type(value)))
        return f"{make}({fields}, {trace.tensor(value.base, any_layout=True)}, {kind})"
    return trace.program.source_of(value)


def _encoded(trace: "Trace", value: Any, metadata: dict[str, Any]) -> str:
    """Return an expression that unpacks the launch arguments of a TMA descriptor."""
    source_of, encode = trace.program.source_of, tensor_maps.encoder(concrete(_fields(value)), metadata)
    layout = f"{source_of(tuple(value.shape))}, {source_of(tuple(value.strides))}"
    return f"*{source_of(tensor_maps.encoded)}({source_of(encode)}, {trace.address(value.base)}, {layout})"


def _is_descriptor(value: Any) -> bool:
    """Return whether an argument is a TMA descriptor. Triton's and Gluon's classes share no base."""
    return dataclasses.is_dataclass(value) and "block_shape" in vars(value)


def _fields(value: Any) -> dict[str, Any]:
    return {name: each for name, each in vars(value).items() if name != "base"}
