"""Replaces a model's own RMSNorm code with torch's fused kernel, in eager inference.

Llama's norm launches eight kernels, and a layer's two norms take about a fifth of its host time.
"""

import operator
from collections.abc import Callable, Iterable
from types import MethodType
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch._C import _is_any_autocast_enabled, _is_tracing
from torch.compiler import is_dynamo_compiling

from tuner_kernels.acceleration import fx_trace
from tuner_kernels.acceleration.layers import Override, can_skip
from tuner_kernels.runtime.dispatch import needs_gradient

# The override goes in this attribute, which `nn.Module.__call__` runs if set. torch.compile ignores it on a module
# with no hooks, so compiled code gets the original norm, which Inductor fuses. Replacing `forward` would add guards.
CALL_IMPL = "_compiled_call_impl"

_OPS = ("to", "float", "type_as", "pow", "mean", getattr, operator.add, operator.mul, torch.rsqrt)


def _scaled(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    return torch.rms_norm(x, weight.shape, weight, epsilon)


def _scaled_by_one_plus(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    """Return the norm times (1 + weight), as in Gemma. That sum is not formed, since 16 bits would round it badly."""
    normalized = torch.rms_norm(x, weight.shape, None, epsilon)
    return torch.addcmul(normalized, normalized, weight)


Form = Callable[[Tensor, Tensor, float], Tensor]
# By graph, width and epsilon. A model has hundreds of norms that are alike.
_forms: dict[tuple[str, int, float], Form | None] = {}


class RmsNormCall(Override):
    """The call of an RMSNorm module. Anything but plain inference runs the module's own code."""

    def __init__(self, module: nn.Module, form: Form, epsilon_name: str, methods: Iterable[str]) -> None:
        super().__init__(module)
        self.form, self.epsilon_name = form, epsilon_name
        self.traced = [(name, getattr(module, name).__func__) for name in ("forward", *methods)]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module = self.module()
        weight = module._parameters.get("weight")
        if len(args) == 1 and not kwargs and _is_plain(args[0], weight) and self._is_unchanged(module):
            return self.form(args[0], weight, getattr(module, self.epsilon_name))
        return module._call_impl(*args, **kwargs)

    def _is_unchanged(self, module: nn.Module) -> bool:
        for name, function in self.traced:
            if getattr(getattr(module, name, None), "__func__", None) is not function:
                return False
        return can_skip((module,))


def override_for(module: Any) -> RmsNormCall | None:
    """Return a module's override if it computes just RMSNorm with a weight. Its trace and its values show that."""
    weight = module._parameters.get("weight")
    if type(weight) is not nn.Parameter or weight.dim() != 1 or module._modules:
        return None
    if "forward" in module.__dict__ or module.__dict__.get(CALL_IMPL):
        return None
    if (traced := fx_trace.trace(module, methods=True)) is None:
        return None
    graph, attributes = traced
    methods = [name for name, value in attributes.items() if isinstance(value, MethodType)]
    values = {name: value for name, value in attributes.items() if name not in methods}
    # Epsilon must be the only value, since any other could switch the code to something else.
    if [*map(type, values.values())] != [float]:
        return None
    if any(node.target not in _OPS for node in graph.nodes if node.op.startswith("call")):
        return None
    ((name, epsilon),) = values.items()
    if (key := (str(graph), len(weight), epsilon)) not in _forms:
        matching = (each for each in (_scaled, _scaled_by_one_plus) if _matches(graph, each, len(weight), epsilon))
        _forms[key] = next(matching, None)
    return RmsNormCall(module, form, name, methods) if (form := _forms[key]) else None


def _matches(graph: fx.Graph, form: Form, width: int, epsilon: float) -> bool:
    """Return whether a graph gives a form's values and dtype, on inputs of two ranks."""
    for sizes, dtype, tolerance in (((2,), torch.float32, 1e-5), ((2, 3, 2), torch.bfloat16, 0.02)):
        ramp = torch.arange(torch.Size(sizes).numel() * width, device="cpu").view(*sizes, width)
        # The squares are about as large as epsilon, so that it matters. The mean is not zero, unlike LayerNorm's.
        x = ((ramp.sin() + ramp / ramp.numel()) * abs(epsilon) ** 0.5).to(dtype)
        weight = (2 + torch.arange(width, device="cpu").cos()).to(dtype)
        try:
            actual = fx.GraphModule({"weight": weight}, graph)(x)
        except Exception:
            # It needs other tensors, or inputs of another rank.
            return False
        expected = form(x, weight, epsilon)
        alike = type(actual) is Tensor and (actual.shape, actual.dtype, actual.device) == (x.shape, dtype, x.device)
        if not (alike and actual.allclose(expected, tolerance, tolerance)):
            return False
    return True


def _is_plain(x: Any, weight: Any) -> bool:
    """Return whether the fused kernel gives the dtype and strides that the module's code would, with no gradients."""
    return (
        not is_dynamo_compiling()
        and type(x) is Tensor
        and type(weight) is nn.Parameter
        and x.dtype is weight.dtype
        and x.device == weight.device
        and not needs_gradient(x, weight)
        # The ONNX exporter that uses `torch.jit.trace` has no rule for the fused op.
        and not (x.is_nested or _is_any_autocast_enabled() or _is_tracing())
        and x.shape[-1:] == weight.shape
        and (x.is_contiguous() or [*x.stride()] == sorted(x.stride(), reverse=True))
    )
