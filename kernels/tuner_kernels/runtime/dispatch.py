"""What every op does between checking its arguments and launching."""

import ast
import contextlib
import functools
import operator
from collections.abc import Callable
from typing import Any, TypeAlias

import torch
import triton

from tuner_kernels.backends import hardware_of
from tuner_kernels.common.dtypes import NAMES
from tuner_kernels.hardware import Hardware
from tuner_kernels.jit.math import INTERPRETED
from tuner_kernels.runtime import launch_options
from tuner_kernels.runtime.lookup import config_for
from tuner_kernels.template import Config, Shape, Template

Forced: TypeAlias = Config | triton.Config | None


def define(name: str, run: Callable[..., Any], fake: Callable[..., Any], mutates: tuple[str, ...] = ()) -> None:
    """Registers torch.ops.tuner.<name>. `torch.library.custom_op` would add its own wrappers to every call."""
    qualified = f"tuner::{name}"
    torch.library.define(qualified, torch.library.infer_schema(run, mutates_args=mutates))
    torch.library.impl(qualified, "default", run)
    torch.library.register_fake(qualified, fake)


def as_dict(config: Forced) -> Config:
    return config.all_kwargs() if isinstance(config, triton.Config) else dict(config or {})


def as_text(config: Forced) -> str | None:
    """A forced config in a form that an op's schema can carry."""
    pairs = [f"{name!r}: {concrete(value)!r}" for name, value in as_dict(config).items()]
    return "{" + ", ".join(pairs) + "}" if pairs else None


def concrete(value: Any) -> Any:
    """torch.compile makes a number symbolic once it has seen it change."""
    return operator.index(value) if type(value) is int else value


def run(template: Template, shape: Shape, forced: str | None, *inputs: Any) -> Any:
    with on_device_of(inputs[0]):
        hardware = hardware_of(inputs[0].device)
        config = config_for(template, shape, hardware)
        if forced is not None:
            config = _overridden(config, forced, hardware)
        try:
            return template.launch(launch_options.to_triton(config, triton.__version__), *inputs)
        except triton.OutOfResources:
            # Misaligned tensors take the pointer style, in which the same tiles can need more shared memory.
            kept = _parse(forced or "{}")
            if template.picks is None or not kept.keys() <= set(template.host_knobs):
                raise
            for pick in template.picks(shape, hardware):
                with contextlib.suppress(triton.OutOfResources):
                    return template.launch(launch_options.to_triton(pick | kept, triton.__version__), *inputs)
            raise


def on_device_of(x: torch.Tensor) -> contextlib.AbstractContextManager[Any]:
    """Triton launches on the current device, wherever the tensors are."""
    device = x.device
    if device.type == "cpu" and not INTERPRETED:
        raise ValueError("CPU tensors need Triton's interpreter: set TRITON_INTERPRET=1 before importing triton")
    if device.index is None or _device_count() == 1:
        return contextlib.nullcontext()
    return torch.accelerator.device_index(device.index)


def check_tensors(**tensors: torch.Tensor | None) -> None:
    """As `check_placement`, and they must share a supported dtype."""
    check_placement(**tensors)
    given = [(name, x) for name, x in tensors.items() if x is not None]
    first_name, first = given[0]
    for name, x in given:
        if x.dtype not in NAMES:
            raise TypeError(f"{name} is {x.dtype}: use bfloat16, float16 or float32")
        if x.dtype != first.dtype:
            raise TypeError(f"{name} is {x.dtype} and {first_name} is {first.dtype}: they must match")


def check_placement(**tensors: torch.Tensor | None) -> None:
    """The given tensors must share a device, and need no gradient."""
    given = [(name, x) for name, x in tensors.items() if x is not None]
    first_name, first = given[0]
    for name, x in given:
        if not isinstance(x, torch.Tensor):
            raise TypeError(f"{name} must be a tensor, not {type(x).__name__}")
        if x.device != first.device:
            raise ValueError(f"{name} is on {x.device} and {first_name} is on {first.device}: they must match")
        if x.requires_grad and torch.is_grad_enabled():
            raise NotImplementedError(f"{name} requires a gradient, and there is no backward pass: use torch.no_grad()")


def _overridden(config: Config, forced: str, hardware: Hardware) -> Config:
    knobs = launch_options.normalize(_parse(forced), hardware)
    if unknown := knobs.keys() - config.keys() - {"num_ctas", "maxnreg"}:
        raise ValueError(f"config has no knob {', '.join(sorted(unknown))} on this device: use {', '.join(config)}")
    if not launch_options.allows(config | knobs, hardware):
        raise ValueError("config has too many warps for its grf_mode: use at most 32, or 64 with grf_mode 128")
    return config | knobs


_device_count = functools.cache(torch.accelerator.device_count)
_parse: Callable[[str], Config] = functools.lru_cache(256)(ast.literal_eval)
