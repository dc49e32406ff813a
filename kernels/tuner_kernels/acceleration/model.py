"""`accelerate` and `undo_accelerate`."""

import sys
from collections import Counter
from typing import Any, TypeVar

import torch
from torch import nn

from tuner_kernels.acceleration import rewriting, rms_norm, shared_input, stacking
from tuner_kernels.acceleration.experts import ExpertsForward, is_experts
from tuner_kernels.acceleration.fp8 import Fp8LinearForward, is_fp8_linear
from tuner_kernels.acceleration.layers import (
    LinearForward,
    Override,
    Restack,
    SharedInput,
    SharedInputForward,
    is_linear,
    override_of,
)

Model = TypeVar("Model", bound=nn.Module)


def accelerate(model: Model, *, force: bool = False) -> Model:
    """Make a model's Linear layers, experts and attention call our kernels, fused where possible. Return the model.

    A call uses our kernel if its table row says that it beats torch's, or with `force` wherever it applies.
    """
    undo_accelerate(model)
    modules = list(model.modules())
    uses = Counter(_address(x) for module in modules for x in module._parameters.values() if x is not None)
    parents = Counter(id(child) for module in modules for child in module._modules.values())
    linears = {id(module): module for module in modules if is_linear(module)}

    def is_stackable(layer: nn.Module) -> bool:
        tied = parents[id(layer)] > 1 or any(uses[_address(x)] > 1 for x in layer.parameters())
        return type(layer) is nn.Linear and not tied

    # Everything is traced before anything is changed.
    overrides: list[tuple[nn.Module, str, Override]] = [
        (layer, "forward", LinearForward(layer, force)) for layer in linears.values()
    ]
    for module in modules:
        if is_experts(module):
            overrides.append((module, "forward", ExpertsForward(module, force)))
        elif is_fp8_linear(module):
            overrides.append((module, "forward", Fp8LinearForward(module, force)))
        elif norm := rms_norm.override_for(module):
            overrides.append((module, rms_norm.CALL_IMPL, norm))
        elif "forward" not in module.__dict__:
            names = [name for name, child in module._modules.items() if id(child) in linears]
            overrides += _fuse(module, names, [name for name in names if is_stackable(getattr(module, name))], force)
    for module, method, override in overrides:
        module.__dict__[method] = override.method
        # Before every call, torch.compile checks that this is None. It finds it faster on the instance than on a base.
        module.__dict__.setdefault(rms_norm.CALL_IMPL, None)
        if isinstance(override, Restack):
            override.for_each_stack(stacking.stack)
    _release_old_weights(model)
    if (attention := _transformers_attention(model)) is not None:
        attention.enable(model, force)
    return model


def undo_accelerate(model: Model) -> Model:
    """Make an accelerated model run torch's own code again. Return the same model."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    for module in model.modules():
        for method in ("forward", "_apply", rms_norm.CALL_IMPL):
            if (override := override_of(module, method)) is not None:
                del module.__dict__[method]
            if isinstance(override, Restack):
                override.for_each_stack(stacking.unstack)
        if module.__dict__.get(rms_norm.CALL_IMPL) is None:
            module.__dict__.pop(rms_norm.CALL_IMPL, None)
    if (attention := _transformers_attention(model)) is not None:
        attention.disable(model)
    return model


def _fuse(
    module: nn.Module, linears: list[str], stackable: list[str], force: bool
) -> list[tuple[nn.Module, str, Override]]:
    """Return the overrides that fuse a module's own steps and its direct children."""
    forward, fused, pairs = rewriting.rewrite(module, linears, stackable, force)
    overrides: list[tuple[nn.Module, str, Override]] = [(module, "forward", forward)] if forward else []
    groups = shared_input.find_groups(module, [name for name in stackable if name not in fused])
    for names in groups:
        group = SharedInput(module, names, force)
        for index, layer in enumerate(getattr(module, name) for name in names):
            overrides.append((layer, "forward", SharedInputForward(layer, group, index, force)))
    return [*overrides, (module, "_apply", Restack(module, [*pairs, *groups]))] if pairs or groups else overrides


def _release_old_weights(model: nn.Module) -> None:
    """Give the memory that stacked weights left back to the device. torch's allocator would keep it reserved."""
    for kind in {each.device.type for each in model.parameters()} & {"cuda", "xpu"}:
        torch.get_device_module(kind).empty_cache()


def _address(parameter: nn.Parameter) -> int:
    """Return a number that tied parameters share."""
    has_data = type(parameter) is nn.Parameter and not parameter.is_meta and not parameter.is_sparse
    return parameter.data_ptr() if has_data else id(parameter)


def _transformers_attention(model: nn.Module) -> Any:
    """Return the module that handles transformers' attention, or None if the model has no part from transformers."""
    base = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", None)
    if base is None or not any(isinstance(module, base) for module in model.modules()):
        return None
    from tuner_kernels.integrations import transformers_sdpa

    return transformers_sdpa
