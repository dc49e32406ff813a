"""Finds a module's Linear layers that read the same input, by running its `forward` on the meta device.

The other arguments are None, so the run often stops early. The Q, K and V projections come first, which is enough.
"""

import copy
import functools
import inspect
import traceback
from collections import OrderedDict
from collections.abc import Collection
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

_PROBE_SIZES = (2, 3)  # batch and tokens


class _Call(NamedTuple):
    name: str
    input: Tensor
    version: int  # of the input, which rises when it is changed in place
    output: Tensor


class _Run(NamedTuple):
    calls: list[_Call]
    stop: list[tuple[str, int | None]]  # where it raised, if it did
    live: list[Any]  # what it returned, or its local variables when it raised


def find_groups(module: nn.Module, names: Collection[str]) -> list[list[str]]:
    """Return the groups among these Linear children that one GEMM can compute, each in the order of its calls."""
    layers = {name: getattr(module, name) for name in module._modules if name in names}
    widths = [layer.in_features for layer in layers.values()]
    for width in dict.fromkeys(width for width in widths if widths.count(width) > 1):
        dense = _run(module, layers, width, strided=())
        called, groups = [call.name for call in dense.calls], dict[Any, list[_Call]]()
        for call in dense.calls:
            if called.count(call.name) == 1:
                groups.setdefault((id(call.input), call.version, layers[call.name].bias is None), []).append(call)
        found = [[call.name for call in calls] for calls in groups.values() if _may_be_strided(calls, dense)]
        # The fused outputs are column ranges of one tensor, on which some views fail.
        if found and _run(module, layers, width, strided=[name for each in found for name in each]).stop == dense.stop:
            return found
    return []


def _may_be_strided(calls: list[_Call], run: _Run) -> bool:
    """Return whether there are several calls, and no code that was not run can rely on a contiguous output."""
    outputs = [call.output for call in calls]
    # One head that was moved in front of the tokens counts as contiguous, though several would not.
    one_head = (_PROBE_SIZES[0], 1, _PROBE_SIZES[1])
    live = [x for x in run.live if isinstance(x, Tensor) and x.is_contiguous() and x.shape[:-1] != one_head]
    return len(calls) > 1 and not any(
        x.untyped_storage() is output.untyped_storage() for x in live for output in outputs
    )


def _run(module: nn.Module, layers: dict[str, nn.Linear], width: int, strided: Collection[str]) -> _Run:
    calls: list[_Call] = []

    def record(name: str, input: Tensor) -> Tensor:
        n = layers[name].out_features
        output = input.new_empty(*input.shape[:-1], 2 * n if name in strided else n)[..., :n]
        calls.append(_Call(name, input, input._version, output))
        return output

    with torch.inference_mode(False), torch.no_grad(), torch.device("meta"):
        try:
            probe = _meta_copy(module)
            for name in layers:
                getattr(probe, name).forward = functools.partial(record, name)
            x = torch.empty(*_PROBE_SIZES, width, dtype=next(iter(layers.values())).weight.dtype)
            _, *others = inspect.signature(probe.forward).parameters.values()
            required = [p for p in others if p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD]
            return _Run(calls, [], tree_leaves(probe.forward(x, *[None] * len(required))))
        except Exception as error:
            frames = list(traceback.walk_tb(error.__traceback__))[1:]
            live = tree_leaves([dict(frame.f_locals) for frame, _ in frames])
            return _Run(calls, [(frame.f_code.co_name, line) for frame, line in frames], live)


def _meta_copy(module: nn.Module) -> nn.Module:
    """Return a copy with no data and no hooks, so that running it leaves the module as it was."""
    probe = object.__new__(type(module))
    for name, value in module.__dict__.items():
        if name in ("_parameters", "_buffers"):
            value = {key: x if x is None else torch.empty(x.shape, dtype=x.dtype) for key, x in value.items()}
        elif name == "_modules":
            value = {key: child if child is None else _meta_copy(child) for key, child in value.items()}
        elif "_hooks" in name and isinstance(value, dict):
            value = OrderedDict()
        elif isinstance(value, Tensor):
            value = torch.empty(value.shape, dtype=value.dtype)
        elif isinstance(value, list | dict | set):
            value = copy.copy(value)
        if name not in ("forward", "_compiled_call_impl"):
            probe.__dict__[name] = value
    probe.training = False
    return probe
