"""Changes a model's layers for tracing: identical ones run only once, and experts that torch would run are skipped."""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from tuner.workloads.meta_model.recorder import Call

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


def skip_other_experts(model: nn.Module, train: bool) -> bool:
    """Skip the experts that `accelerate` leaves to torch, since routing needs data. Return whether there are any."""
    found = False
    for name, experts in model.named_modules():
        down, shared = getattr(experts, "down_proj", None), "shared" in name.rpartition(".")[2]
        if isinstance(down, Tensor) and down.dim() == 3 and not shared and (train or "forward" not in vars(experts)):
            experts.forward, found = lambda hidden_states, *_, **__: torch.empty_like(hidden_states), True
        elif type(experts).__name__.endswith("ParallelExperts"):
            experts.forward, found = functools.partial(_skip_projection, experts), True
    return found


def _skip_projection(experts: Any, inputs: Tensor, *_: Any) -> Tensor:
    """Stand in for a module that holds one projection of all the experts, and takes the tokens sorted by expert."""
    return inputs.new_empty(len(inputs), experts.weight.shape[1])
