"""Runs an RMSNorm that a model spells out op by op, as Llama's does, with torch's one fused kernel.

Eager code spends about a fifth of a Llama layer's host time on the eight kernels of each such norm.
"""

import operator
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch._C import _is_any_autocast_enabled, _is_tracing
from torch.compiler import is_dynamo_compiling

from tuner_kernels.acceleration import rewriting
from tuner_kernels.acceleration.layers import Override, can_skip

# `nn.Module.__call__` runs this attribute if it is set, as by `module.compile()`. torch.compile ignores it on a module
# with no hooks. It fuses the norm itself, and a replaced `forward` would add to its checks before every call.
CALL_IMPL = "_compiled_call_impl"

_OPS = ("to", "float", "type_as", "pow", "mean", getattr, operator.add, operator.mul, torch.rsqrt)
# By graph, width and epsilon. A model has hundreds of norms that are alike.
_is_rms_norm: dict[tuple[str, int, float], bool] = {}


class RmsNormCall(Override):
    """The call of an RMSNorm module. Anything but plain inference runs the module's own code."""

    def __init__(self, module: nn.Module, epsilon_name: str) -> None:
        super().__init__(module)
        self.epsilon_name, self.traced = epsilon_name, type(module).forward

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module = self.module()
        weight = module._parameters.get("weight")
        unchanged = type(module).forward is self.traced and can_skip((module,))
        if unchanged and len(args) == 1 and not kwargs and _is_plain(args[0], weight):
            return torch.rms_norm(args[0], weight.shape, weight, getattr(module, self.epsilon_name))
        return module._call_impl(*args, **kwargs)


def override_for(module: Any) -> RmsNormCall | None:
    """Return a module's override if it computes just RMSNorm with a weight. Its trace and its values show that."""
    weight = module._parameters.get("weight")
    if type(weight) is not nn.Parameter or weight.dim() != 1 or module._modules:
        return None
    if "forward" in module.__dict__ or module.__dict__.get(CALL_IMPL) or (traced := rewriting.trace(module)) is None:
        return None
    graph, attributes = traced
    # Epsilon must be the only attribute, since any other could switch the code to something else.
    if [*map(type, attributes.values())] != [float]:
        return None
    if any(node.target not in _OPS for node in graph.nodes if node.op.startswith("call")):
        return None
    ((name, epsilon),) = attributes.items()
    if (key := (str(graph), len(weight), epsilon)) not in _is_rms_norm:
        _is_rms_norm[key] = _matches_rms_norm(graph, len(weight), epsilon)
    return RmsNormCall(module, name) if _is_rms_norm[key] else None


def _matches_rms_norm(graph: fx.Graph, width: int, epsilon: float) -> bool:
    """Return whether a graph gives RMSNorm's values and dtype, on inputs of two ranks."""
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
        expected = torch.rms_norm(x, (width,), weight, epsilon)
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
        and not (torch.is_grad_enabled() and (x.requires_grad or weight.requires_grad))
        # The ONNX exporter that uses `torch.jit.trace` has no rule for the fused op.
        and not (x.is_nested or _is_any_autocast_enabled() or _is_tracing())
        and x.shape[-1:] == weight.shape
        and (x.is_contiguous() or [*x.stride()] == sorted(x.stride(), reverse=True))
    )
