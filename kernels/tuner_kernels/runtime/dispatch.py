"""The path that every op call takes: check the tensors, look up the config, and launch the template with it."""

import ast
import contextlib
import functools
import itertools
import operator
from collections.abc import Callable
from typing import Any, TypeAlias

import torch
import triton

from tuner_kernels.backends import hardware_of
from tuner_kernels.common.dtypes import NAMES
from tuner_kernels.common.math import INTERPRETED
from tuner_kernels.hardware import Hardware
from tuner_kernels.runtime import key_lengths, launch_options, plans
from tuner_kernels.runtime.symbols import concrete
from tuner_kernels.runtime.traced_tensor import IMPLEMENTATIONS
from tuner_kernels.runtime.tracing import config_for, device_count
from tuner_kernels.template import Config, Shape, Template
from tuner_kernels.version import knob_rules_of

# An op's `config=` argument, which overrides some or all of the knobs.
ConfigOverride: TypeAlias = Config | triton.Config | None

# The launch options that an override may set although the template's space lacks them.
_ALWAYS_OVERRIDABLE = {"num_ctas", "maxnreg"}
_MAX_CACHED_OVERRIDES = 4096


def run(template: Template, shape: Shape, override: str | None, *inputs: Any) -> Any:
    """Launch a template with the config for this shape. `override` comes from `serialize_config`."""
    with device_guard(inputs[0]):
        hardware = hardware_of(inputs[0].device)
        config = config_for(template, shape, hardware)
        if override is not None:
            config = _apply_override(template, shape, config, override, hardware)
        try:
            return template.launch(launch_options.to_triton(config, triton.__version__), *inputs)
        except triton.OutOfResources:
            # Misaligned tensors fall back to pointer loads, with which the same tiles can need more shared memory.
            # Try the template's known good configs instead, unless the caller chose the kernel's knobs.
            overridden = _parse_config(override or "{}")
            if template.picks is None or not overridden.keys() <= set(template.host_knobs):
                raise
            picks = template.picks(concrete(shape), hardware)
            for pick in itertools.filterfalse(knob_rules_of(template).experimental_knob, picks):
                with contextlib.suppress(triton.OutOfResources):
                    return template.launch(launch_options.to_triton(pick | overridden, triton.__version__), *inputs)
            raise


def check_override(template: Template, shape: Shape, override: str, device: torch.device) -> None:
    """Raise ValueError if `run` would refuse an override. An op that launches before `run` calls this first."""
    hardware = hardware_of(device)
    # A plan needs no guard for this: it has one on the config, and checks all its guards before it launches.
    config = key_lengths.choice_for(template, concrete(shape), hardware).config
    _apply_override(template, shape, config, override, hardware)


def register_op(
    name: str,
    implementation: Callable[..., Any],
    fake: Callable[..., Any],
    mutates: tuple[str, ...] = (),
    growing: plans.Growing | None = None,
) -> None:
    """Register `torch.ops.tuner.<name>`, with the schema of `implementation`. `fake` is its meta function."""
    # `torch.library.custom_op` would add its own wrappers to every call.
    qualified = f"tuner::{name}"
    torch.library.define(qualified, torch.library.infer_schema(implementation, mutates_args=mutates))
    torch.library.impl(qualified, "default", plans.planned(growing, inside_op=True)(implementation))
    torch.library.register_fake(qualified, fake)
    IMPLEMENTATIONS[getattr(torch.ops.tuner, name)] = implementation


def config_as_dict(config: ConfigOverride) -> Config:
    """Return an op's `config=` argument as a new dict."""
    return config.all_kwargs() if isinstance(config, triton.Config) else dict(config or {})


def serialize_config(config: ConfigOverride) -> str | None:
    """Return an op's `config=` argument as a string, since a torch op cannot take a dict. None if it is empty."""
    pairs = [f"{name!r}: {specialize_int(value)!r}" for name, value in config_as_dict(config).items()]
    return "{" + ", ".join(pairs) + "}" if pairs else None


def specialize_int(value: Any) -> Any:
    """Make torch.compile treat an int as a constant. It makes an int symbolic once it has seen it change."""
    return operator.index(value) if type(value) is int else value


def device_guard(x: torch.Tensor) -> contextlib.AbstractContextManager[Any]:
    """Return a context in which x's device is current. Triton launches there, wherever the tensors are."""
    device = x.device
    if device.type == "cpu" and not INTERPRETED:
        raise ValueError("CPU tensors need Triton's interpreter: set TRITON_INTERPRET=1 before importing triton")
    if device.index is None or device_count() == 1:
        return contextlib.nullcontext()
    return torch.accelerator.device_index(device.index)


def check_tensors(**tensors: torch.Tensor | None) -> None:
    """Raise unless the tensors share a device and a supported dtype, and need no gradient. None is skipped."""
    check_device_and_grad(**tensors)
    given = [(name, x) for name, x in tensors.items() if x is not None]
    first_name, first = given[0]
    for name, x in given:
        if x.dtype not in NAMES:
            raise TypeError(f"{name} is {x.dtype}: use bfloat16, float16 or float32")
        if x.dtype != first.dtype:
            raise TypeError(f"{name} is {x.dtype} and {first_name} is {first.dtype}: they must match")


def check_device_and_grad(**tensors: torch.Tensor | None) -> None:
    """Raise unless the tensors share a device and need no gradient. None is skipped."""
    if name := check_device(**tensors):
        raise NotImplementedError(f"{name} requires a gradient, and there is no backward pass: use torch.no_grad()")


def check_not_none(**tensors: Any) -> None:
    """Raise TypeError if any of these arguments is None."""
    for name, x in tensors.items():
        if x is None:
            raise TypeError(f"{name} must be a tensor, not None")


def check_device(**tensors: torch.Tensor | None) -> str | None:
    """Raise unless the tensors share a device. Return the name of the first that needs a gradient. None is skipped."""
    given = [(name, x) for name, x in tensors.items() if x is not None]
    (first_name, first), needs_grad = given[0], None
    for name, x in given:
        if not isinstance(x, torch.Tensor):
            raise TypeError(f"{name} must be a tensor, not {type(x).__name__}")
        if x.device != first.device:
            raise ValueError(f"{name} is on {x.device} and {first_name} is on {first.device}: they must match")
        if x.requires_grad and torch.is_grad_enabled():
            needs_grad = needs_grad or name
    return needs_grad


def needs_gradient(*tensors: torch.Tensor | None) -> bool:
    """Return whether autograd would record a call with these tensors. None is skipped."""
    return torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors)


def _apply_override(template: Template, shape: Shape, config: Config, override: str, hardware: Hardware) -> Config:
    """Return the config with an override's knobs. Each pair of them is checked only once."""
    # The entry holds the objects whose ids are in its key, so that those ids cannot be reused.
    if entry := _overridden.get(key := (id(config), override, id(hardware))):
        return entry[0]
    knobs = _override_knobs(template, override, hardware)
    if unknown := knobs.keys() - config.keys() - _ALWAYS_OVERRIDABLE:
        raise ValueError(f"config has no knob {', '.join(sorted(unknown))} on this device: use {', '.join(config)}")
    # An experimental config may run only as it was checked, so an override changes the default instead.
    experimental = knob_rules_of(template).experimental_knob(config)
    merged = (template.default_for(concrete(shape), hardware) if experimental else config) | knobs
    _check_knobs(template, merged, hardware)
    if len(_overridden) >= _MAX_CACHED_OVERRIDES:
        _overridden.clear()
    _overridden[key] = merged, config, hardware
    return merged


@functools.lru_cache(256)
def _override_knobs(template: Template, override: str, hardware: Hardware) -> Config:
    knobs = launch_options.normalize(_parse_config(override), hardware)
    # Unless the override sets `grf_mode`, assume the one that allows most warps.
    _check_knobs(template, {launch_options.GRF_MODE: "128"} | knobs, hardware)
    return knobs


def _check_knobs(template: Template, knobs: Config, hardware: Hardware) -> None:
    if problem := knob_rules_of(template).problem(knobs):
        raise ValueError(f"config's {problem}")
    if name := knob_rules_of(template).experimental_knob(knobs):
        raise ValueError(f"config's {name} is experimental, and needs a table: run `tuner search --set {name}=1`")
    launch_options.check(knobs, hardware)


def _parse_config(override: str) -> Config:
    try:
        return dict(ast.literal_eval(override))
    except (SyntaxError, ValueError) as error:
        raise ValueError(f"config is {override:.200}: give each knob a Python int, str or None") from error


_overridden: dict[tuple[int, str, int], tuple[Config, Config, Hardware]] = {}
