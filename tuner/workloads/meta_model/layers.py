"""Changes a model's layers for tracing: identical ones run only once, and experts get equal shares of the tokens."""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from transformers.activations import ACT2FN

import tuner_kernels
from tuner.workloads.meta_model.recorder import Call
from tuner_kernels.common.operands import cdiv

# The attributes that hold a layer's own position.
_INDEX_NAMES = ("layer_idx", "layer_id", "layer_number", "layer_index", "layer_num")


def skip_repeats(model: Any, calls: list[Call]) -> None:
    """Make each layer repeat the calls and the output of an identical one that had such inputs in this pass."""
    done: dict[Hashable, tuple[list[Call], Any]] = {}

    def forward(name: str, kind: Hashable, run: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        key = kind, *(tuple(x.shape) for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor))
        if key in done:
            made, out = done[key]
            calls.extend(call._replace(layer=name) for call in made)
        else:
            start, out = len(calls), run(*args, **kwargs)
            done[key] = calls[start:], out
        return out

    model.register_forward_pre_hook(lambda *_: done.clear())
    config, kinds = model.config.get_text_config(), dict[Hashable, int]()
    depth = getattr(config, "num_hidden_layers", None)
    # The model chooses each layer's mask and cache from lists such as `layer_types`.
    lists = [each for each in config.to_dict().values() if isinstance(each, list) and len(each) == depth]
    for prefix, layers in model.named_modules():
        if isinstance(layers, nn.ModuleList) and len(layers) == depth:
            for index, layer in enumerate(layers):
                description = prefix, repr([each[index] for each in lists]), *map(_describe, layer.modules())
                kind = kinds.setdefault(description, len(kinds))
                layer.forward = functools.partial(forward, f"{prefix}.{index}", kind, layer.forward)


def _describe(module: nn.Module) -> Hashable:
    """Return what can decide a module's calls: its class, its settings, and its parameters' sizes."""
    settings = {name: x for name, x in vars(module).items() if isinstance(x, int | str) and name not in _INDEX_NAMES}
    return type(module), *settings.items(), *(x.shape for x in module.parameters(recurse=False))


def route_evenly(model: nn.Module, calls: list[Call]) -> None:
    """Make each set of experts call our GEMM on an equal share of the tokens."""
    for parent in model.modules():
        for name, experts in parent.named_children():
            down = getattr(experts, "down_proj", None)
            if isinstance(down, Tensor) and down.dim() == 3 and "shared" not in name:
                experts.forward = functools.partial(_run_experts, experts, parent, calls)
            elif type(experts).__name__.endswith("ParallelExperts"):
                experts.forward = functools.partial(_run_projection, experts, calls)


def _run_experts(experts: Any, parent: Any, calls: list[Call], hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Stand in for a module that holds all the experts' MLPs."""
    chosen = next((x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor) and not x.is_floating_point()), None)
    # Llama 4 passes no indices, and a copy of every token for each expert.
    routes = len(hidden_states) // len(experts.down_proj) * parent.top_k if chosen is None else chosen.numel()
    up = "gate_up_proj" if hasattr(experts, "gate_up_proj") else "up_proj"
    transposed = getattr(experts, "is_transposed", getattr(experts, up).shape[-1] != hidden_states.shape[-1])
    # Only a plain SiLU gate can be fused. Experts with another formula bring their own `_apply_gate`.
    silu = isinstance(getattr(experts, "act_fn", None), type(ACT2FN["silu"]) | nn.SiLU)
    plain = getattr(getattr(experts, "_apply_gate", None), "__name__", "") != "_apply_gate"
    for name, act in (up, "swiglu" if up == "gate_up_proj" and silu and plain else "none"), ("down_proj", "none"):
        weights, biases = getattr(experts, name), getattr(experts, f"{name}_bias", None)
        _gemm_of_each(weights if transposed else weights.mT, biases, act, routes, calls)
    return torch.empty_like(hidden_states)


def _run_projection(experts: Any, calls: list[Call], inputs: Tensor, *_: Any) -> Tensor:
    """Stand in for a module that holds one projection of all the experts, and takes the tokens sorted by expert."""
    _gemm_of_each(experts.weight.mT, None, "none", len(inputs), calls)
    return inputs.new_empty(len(inputs), experts.weight.shape[1])


def _gemm_of_each(weights: Tensor, biases: Tensor | None, act: str, routes: int, calls: list[Call]) -> None:
    """Call the first of [experts, k, n] weights on its share of the tokens, and count it for each that gets any."""
    a = weights.new_empty(cdiv(routes, len(weights)), weights.shape[1])
    tuner_kernels.fused_gemm(a, weights[0], bias=None if biases is None else biases[0], act=act)
    calls[-1] = calls[-1]._replace(times=min(routes, len(weights)))
