"""What every op does between checking its arguments and launching."""

import ast
import functools
from collections.abc import Callable
from typing import Any, TypeAlias

import torch
import triton

from tuner_kernels.dtypes import NAMES
from tuner_kernels.hardware import Hardware
from tuner_kernels.jit.math import INTERPRETED
from tuner_kernels.tables import config_for
from tuner_kernels.template import Config, Shape, Template
from tuner_kernels.vendors import grf, hardware_of

Forced: TypeAlias = Config | triton.Config | None


def define(name: str, run: Callable[..., Any], fake: Callable[..., Any], mutates: tuple[str, ...] = ()) -> None:
    """Registers torch.ops.tuner.<name>. `torch.library.custom_op` would add its own wrappers to every call."""
    qualified = f"tuner::{name}"
    torch.library.define(qualified, torch.library.infer_schema(run, mutates_args=mutates))
    torch.library.impl(qualified, "default", run)
    torch.library.register_fake(qualified, fake)


def as_text(config: Forced) -> str | None:
    """A forced config in a form that an op's schema can carry."""
    if config is None:
        return None
    knobs = config.all_kwargs() if isinstance(config, triton.Config) else config
    return "{" + ", ".join([f"{name!r}: {value!r}" for name, value in knobs.items()]) + "}"


def run(template: Template, shape: Shape, forced: str | None, *inputs: Any) -> Any:
    device = inputs[0].device
    if device.type == "cpu" and not INTERPRETED:
        raise ValueError("CPU tensors need Triton's interpreter: set TRITON_INTERPRET=1 before importing triton")
    hardware = hardware_of(device)
    config = config_for(template, shape, hardware)
    if forced is not None:
        return _launch(template, _overridden(config, forced, hardware), inputs)
    try:
        return _launch(template, config, inputs)
    except triton.OutOfResources:
        # Misaligned tensors take the pointer style, in which the same tiles can need more shared memory.
        assert template.picks is not None
        return _launch(template, template.picks(shape, hardware)[-1], inputs)


def _launch(template: Template, config: Config, inputs: tuple[Any, ...]) -> Any:
    config, index = grf.spelled(config, triton.__version__), inputs[0].device.index
    if index is None or _device_count() == 1:
        return template.launch(config, *inputs)
    # Triton launches on the current device, wherever the tensors are.
    with torch.accelerator.device_index(index):
        return template.launch(config, *inputs)


def check_tensors(**tensors: torch.Tensor | None) -> None:
    """The given tensors must share a device and a supported dtype, and need no gradient."""
    given = [(name, x) for name, x in tensors.items() if x is not None]
    first_name, first = given[0]
    for name, x in given:
        if not isinstance(x, torch.Tensor):
            raise TypeError(f"{name} must be a tensor, not {type(x).__name__}")
        if x.dtype not in NAMES:
            raise TypeError(f"{name} is {x.dtype}: use bfloat16, float16 or float32")
        if x.dtype != first.dtype:
            raise TypeError(f"{name} is {x.dtype} and {first_name} is {first.dtype}: they must match")
        if x.device != first.device:
            raise ValueError(f"{name} is on {x.device} and {first_name} is on {first.device}: they must match")
        if x.requires_grad and torch.is_grad_enabled():
            raise NotImplementedError(f"{name} requires a gradient, and there is no backward pass: use torch.no_grad()")


def _overridden(config: Config, forced: str, hardware: Hardware) -> Config:
    knobs = grf.stored(_parse(forced), hardware)
    if unknown := knobs.keys() - config.keys() - {"num_ctas", "maxnreg"}:
        raise ValueError(f"config has no knob {', '.join(sorted(unknown))} on this device: use {', '.join(config)}")
    if not grf.allows(config | knobs, hardware):
        raise ValueError("config has too many warps for its grf_mode: use at most 32, or 64 with grf_mode 128")
    return config | knobs


_device_count = functools.cache(torch.accelerator.device_count)
_parse: Callable[[str], Config] = functools.lru_cache(256)(ast.literal_eval)
