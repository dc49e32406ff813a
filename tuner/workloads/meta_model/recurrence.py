"""Traces recurrent layers on a few tokens. Their torch code loops over the tokens, which would take minutes."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from tuner.workloads.meta_model.recorder import Call

# The decay of Mamba and gated delta nets, of RWKV, and of RecurrentGemma.
_DECAY_NAMES = {"A_log", "time_decay", "recurrent_param"}
# More than their convolutions are wide, and unlike any size of their state.
_TOKENS = 7


def shorten(model: nn.Module, calls: list[Call]) -> None:
    """Make each recurrent module run on a few tokens, and give the calls and the output of all of them."""
    for module in model.modules():
        if _DECAY_NAMES & module._parameters.keys():
            module.forward = functools.partial(_forward, module.forward, calls)


def _forward(run: Callable[..., Any], calls: list[Call], *args: Any, **kwargs: Any) -> Any:
    hidden = next((x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)), None)
    if hidden is None or hidden.dim() != 3 or (tokens := hidden.shape[1]) <= _TOKENS:
        return run(*args, **kwargs)

    def resized(x: Any, old: int, new: int) -> Any:
        """Resize a tensor whose token axis is its only one, or follows the batch."""
        if not (isinstance(x, Tensor) and x.dim() and x.shape[axis := min(x.dim() - 1, 1)] == old):
            return x
        # The order of the axes in memory decides a GEMM's layout.
        sizes = *x.shape[:axis], new, *x.shape[axis + 1 :]
        return torch.empty_permuted(sizes, x.dim_order(), dtype=x.dtype, device=x.device, requires_grad=x.requires_grad)

    start = len(calls)
    short = functools.partial(resized, old=tokens, new=_TOKENS)
    out = run(*map(short, args), **{name: short(x) for name, x in kwargs.items()})
    for index, call in enumerate(calls[start:], start):
        if call.shape.get("m") == len(hidden) * _TOKENS:
            calls[index] = call._replace(shape=call.shape | {"m": len(hidden) * tokens})
    if isinstance(out, tuple):
        return resized(out[0], _TOKENS, tokens), *out[1:]
    return resized(out, _TOKENS, tokens)
