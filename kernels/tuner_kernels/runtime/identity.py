"""How tables name a kernel that has no template, its launches and its configs. Capturing and pinning both use this.

A "kernel" here is a `@triton.autotune` object, or a jit function that has none.
"""

import copy
import inspect
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import triton
from triton.runtime import Autotuner
from triton.runtime.jit import KernelInterface

from tuner_kernels.common.dtypes import ALL_NAMES
from tuner_kernels.fingerprint import digest, kernel_digest
from tuner_kernels.runtime import launch_options
from tuner_kernels.runtime.launch_options import GRF_MODE
from tuner_kernels.template import Config, Shape, Value

# The shape key that lists the dtypes of the tensor arguments, in the order of the kernel's parameters.
DTYPES_KEY = "dtypes"

# These are attributes of a triton.Config. Everything else, `grf_mode` too, is in its `kwargs`.
_CONFIG_ATTRIBUTES = ("num_warps", "num_stages", "num_ctas", "maxnreg")


def jit_function(kernel: Any) -> Any:
    """Return the jit function beneath any autotuner, heuristics and other wrappers."""
    while hasattr(kernel.fn, "fn") and not inspect.isfunction(kernel.fn):
        kernel = kernel.fn
    return kernel


def kernel_name(kernel: Any) -> str:
    """Return the kernel's module and name, such as `fla.ops.gla.chunk.chunk_gla_fwd_kernel_o`."""
    function = jit_function(kernel).fn
    # A child that `multiprocessing` has spawned runs the main script under another name.
    module = "__main__" if function.__module__ == "__mp_main__" else function.__module__
    return f"{module}.{function.__qualname__.replace('.<locals>', '')}"


def unique_name(name: str, version: str) -> str:
    """Return the name for one of several kernels that share a module and a name, as those from a factory do."""
    return f"{name}@{version[:8]}"


def kernel_version(kernel: Any) -> str:
    """Hash the kernel's source with the helpers and constants that it reaches, and its autotuner's configs.

    The configs count because the calling code may rely on them, as when it sizes a workspace for the smallest block.
    """
    configs = kernel.configs if isinstance(kernel, Autotuner) else ()
    listed = sorted({repr(sorted(knobs_of(config).items())) for config in configs})
    return digest((kernel_digest(jit_function(kernel).fn), *listed))


def key_names(kernel: Any) -> list[str]:
    """Return the arguments that select a config: an autotuner's `key`, or else the constexpr parameters."""
    if isinstance(kernel, Autotuner):
        return [name for name in kernel.keys if name in kernel.arg_names]
    annotations = kernel.fn.__annotations__
    return [name for name in kernel.arg_names if "constexpr" in str(annotations.get(name))]


def launch_shape(kernel: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Shape:
    """Return the shape under which a table holds this launch: the values of its key, and its tensors' dtypes."""
    given = dict(zip(kernel.arg_names, args, strict=False)) | dict(kwargs)
    shape: Shape = {name: shape_value(given.get(name)) for name in key_names(kernel)}
    dtypes = [dtype for name in kernel.arg_names for dtype in dtypes_in(given.get(name))]
    return shape | {DTYPES_KEY: "/".join(map(_dtype_name, dtypes))}


def knobs_of(config: triton.Config) -> Config:
    """Return a Config's values as a table stores them. What is None or Triton's default of one CTA is left out."""
    knobs = {name: _scalar(value) for name, value in config.all_kwargs().items() if value is not None}
    if knobs.get("num_ctas") == 1:
        del knobs["num_ctas"]
    if GRF_MODE in knobs:
        knobs[GRF_MODE] = launch_options.stored_grf_mode(knobs[GRF_MODE])
    return knobs


def config_with(knobs: Config, configs: Sequence[triton.Config]) -> triton.Config:
    """Return the Config among `configs` that has these knobs. If none has, return a changed copy of the most similar.

    A copy keeps that Config's `pre_hook`. A knob that is None counts as absent.
    """
    nearest = closest_config(knobs, configs)
    if not (names := differing_knobs(knobs, nearest)):
        return nearest
    changed = copy.copy(nearest)
    changed.kwargs = {name: value for name, value in nearest.kwargs.items() if name not in names}
    for name in sorted(names):
        value = knobs.get(name)
        if name in _CONFIG_ATTRIBUTES:
            setattr(changed, name, 1 if value is None and name == "num_ctas" else value)
        elif name == GRF_MODE and value is not None:
            changed.kwargs |= launch_options.to_triton({name: value}, triton.__version__)
        elif value is not None:
            # A table holds a dtype or a tuple as text, so the value itself comes from a Config that has it.
            listed = (config.kwargs[name] for config in configs if name in config.kwargs)
            changed.kwargs[name] = next((each for each in listed if _scalar(each) == value), value)
    return changed


def closest_config(knobs: Config, configs: Sequence[triton.Config]) -> triton.Config:
    """Return the Config that differs from these knobs in the fewest kernel arguments, and then launch options."""

    def distance(config: triton.Config) -> tuple[int, int]:
        names = differing_knobs(knobs, config)
        return len(names - {*launch_options.LAUNCH_OPTIONS}), len(names)

    return min(configs, key=distance)


def differing_knobs(knobs: Config, config: triton.Config) -> set[str]:
    """Return the names of the knobs in which a Config differs from these. A knob that is None counts as absent."""
    own, wanted = {"num_ctas": 1} | knobs_of(config), knobs | {"num_ctas": knobs.get("num_ctas") or 1}
    return {name for name in own | wanted if own.get(name) != wanted.get(name)}


def shape_value(value: Any) -> Value:
    """Return a key argument as a shape holds it. A tensor stands for its dtype."""
    if hasattr(value, "data_ptr"):
        return _dtype_name(value.dtype)
    return "None" if value is None else _scalar(value)


def _scalar(value: Any) -> Value:
    """Return a number or a text that stands for the value. A dtype or a tuple, say, becomes its text."""
    value = value.value if isinstance(value, triton.language.constexpr) else value
    if isinstance(value, KernelInterface):
        return kernel_name(value)
    if hasattr(value, "item") and not hasattr(value, "data_ptr"):
        value = value.item()
    plain = type(value) in (int, bool, str) or (type(value) is float and math.isfinite(value))
    return value if plain else str(value)


def dtypes_in(value: Any) -> list[Any]:
    """Return the dtypes of the tensors in an argument, which may be a tuple or a tensor descriptor."""
    if isinstance(value, tuple):
        return [dtype for each in value for dtype in dtypes_in(each)]
    tensor = getattr(value, "base", value) if hasattr(value, "block_shape") else value
    return [tensor.dtype] if hasattr(tensor, "data_ptr") else []


def _dtype_name(dtype: Any) -> str:
    exact = isinstance(dtype, torch.dtype) and dtype.itemsize > 1 and dtype in ALL_NAMES
    return ALL_NAMES[dtype] if exact else str(dtype).removeprefix("torch.")
