"""Keeps several layers' weights side by side in one allocation, so that one GEMM can read them all.

Each parameter gets a storage object of its own over its part. Saving and copying therefore see separate tensors, and
the allocation is freed with its last parameter.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn import functional

from tuner_kernels.gemm.launch import columns_per_output
from tuner_kernels.gemm.op import fused_gemm
from tuner_kernels.gemm.reference import ACTIVATIONS
from tuner_kernels.runtime import autocast, plans

_ATTRIBUTE = "_tuner_stack"


class _Stack(NamedTuple):
    whole: Tensor  # the weights as [n, k], or the biases as [n]
    places: list[tuple[int, torch.Size, tuple[int, ...]]]


def stack(parameters: Sequence[Tensor]) -> None:
    """Move parameters into one allocation. Do nothing if they are there already, or cannot be moved."""
    first = parameters[0]
    if _stacked(parameters) is not None or first.is_meta or not all(_movable(each, first) for each in parameters):
        return
    # A parameter can be in only one place, so a second copy of it would go stale.
    if len({*map(id, parameters)}) < len(parameters):
        return
    with torch.inference_mode(first.is_inference()), torch.no_grad():
        whole, start = torch.cat(list(parameters)), 0
        for each in parameters:
            part = whole.untyped_storage()[start : start + each.nbytes]
            each.data = whole.new_empty(0).set_(part, 0, each.shape, each.stride())
            start += each.nbytes
        setattr(first.untyped_storage(), _ATTRIBUTE, _Stack(whole, _places(parameters)))


def unstack(parameters: Sequence[Tensor]) -> None:
    """Give each parameter an allocation of its own again."""
    if _stacked(parameters) is not None:
        with torch.inference_mode(parameters[0].is_inference()):
            for each in parameters:
                each.data = each.data.clone()


def stacked_gemm(x: Tensor, weights: list[Tensor], biases: list[Tensor], act: str, ours: bool) -> Tensor | None:
    """Return act(x @ weights.T + biases) from one GEMM, ours or torch's, or None if they cannot be stacked."""
    if is_dynamo_compiling():
        (x,) = autocast.cast(autocast.dtype_for(x), x)
        return torch.ops.tuner_accelerate.stacked_gemm(x, weights, biases, act, ours)
    if x.is_meta:
        return _gemm(x, torch.cat(weights), torch.cat(biases) if biases else None, act, ours)
    weight, bias = _stacked(weights), _stacked(biases) if biases else None
    if weight is None or (biases and bias is None):
        # They were copied or replaced since. A graph that is being captured must not record their move.
        if x.device.type in ("cuda", "xpu") and torch.get_device_module(x.device).is_current_stream_capturing():
            return None
        for parameters in filter(None, (weights, biases)):
            stack(parameters)
        weight, bias = _stacked(weights), _stacked(biases) if biases else None
        if weight is None or (biases and bias is None):
            return None
    return _gemm(x, weight, bias, act, ours)


@plans.planned()
def our_linear(x: Tensor, weight: Tensor, bias: Tensor | None, act: str) -> Tensor:
    """Return act(x @ weight.T + bias) from our GEMM. With a launch plan, it does not even make the transposed view."""
    if is_dynamo_compiling() and autocast.dtype_for(x) is None:
        # The caller has checked the tensors. torch.compile would guard every function of `fused_gemm`'s own checks.
        return torch.ops.tuner.gemm(x, weight.t(), x.dtype, act, "none", bias, None, None, None, None)
    return fused_gemm(x, weight.transpose(0, 1), bias=bias, act=act)


def _gemm(x: Tensor, weight: Tensor, bias: Tensor | None, act: str, ours: bool) -> Tensor:
    if ours:
        return our_linear(x, weight, bias, act)
    return ACTIVATIONS[act](functional.linear(x, weight, bias))


def _run(x: Tensor, weights: list[Tensor], biases: list[Tensor], act: str, ours: bool) -> Tensor:
    """Implement the op that a compiled graph calls. A graph cannot see addresses, so they are checked in here."""
    weight, bias = _stacked(weights), _stacked(biases) if biases else None
    if weight is not None and (bias is not None or not biases):
        return _gemm(x, weight.to(x.dtype), bias if ours or bias is None else bias.to(x.dtype), act, ours)
    pairs = itertools.zip_longest(weights, [each.to(x.dtype) for each in biases])
    return ACTIVATIONS[act](torch.cat([functional.linear(x, w.to(x.dtype), b) for w, b in pairs], -1))


def _fake(x: Tensor, weights: list[Tensor], biases: list[Tensor], act: str, ours: bool) -> Tensor:
    return x.new_empty(*x.shape[:-1], sum(each.shape[0] for each in weights) // columns_per_output(act))


def _stacked(parameters: Sequence[Tensor]) -> Tensor | None:
    found = getattr(parameters[0].untyped_storage(), _ATTRIBUTE, None)
    return found.whole if found is not None and found.places == _places(parameters) else None


def _places(parameters: Sequence[Tensor]) -> list[tuple[int, torch.Size, tuple[int, ...]]]:
    return [(each.data_ptr(), each.shape, each.stride()) for each in parameters]


def _movable(parameter: Tensor, first: Tensor) -> bool:
    """Return whether a parameter is like the first, and is no view of a larger tensor or of shared memory."""
    alike = (parameter.dtype, parameter.device, parameter.shape[1:]) == (first.dtype, first.device, first.shape[1:])
    owned = parameter.is_contiguous() and 0 < parameter.nbytes == parameter.untyped_storage().nbytes()
    shared = parameter.is_cpu and parameter.is_shared()
    return alike and owned and not shared and parameter.is_inference() == first.is_inference()


torch.library.define("tuner_accelerate::stacked_gemm", torch.library.infer_schema(_run, mutates_args=()))
torch.library.impl("tuner_accelerate::stacked_gemm", "default", _run)
torch.library.register_fake("tuner_accelerate::stacked_gemm", _fake)
