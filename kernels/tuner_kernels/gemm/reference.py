"""The fused GEMM in torch: the reference that checks accuracy, and the baselines that speed is compared against."""

import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from tuner_kernels.gemm import scales
from tuner_kernels.gemm.launch import Fusion

Baselines = dict[str, Callable[[], Tensor]]

# This many int8 products sum exactly in fp32. GPUs have no integer matmul for every shape.
_MAX_EXACT_INT8_K = 1024
_TF32_MASK = -(1 << 13)


def swiglu(x: Tensor) -> Tensor:
    """Return silu(gate) * up, where x is the gate's columns and then the up projection's."""
    gate, up = x.tensor_split(2, -1)
    return functional.silu(gate) * up


ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "none": lambda x: x,
    "relu": functional.relu,
    "gelu": functional.gelu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "silu": functional.silu,
    "swiglu": swiglu,
}


def reference(a: Tensor, b: Tensor, fusion: Fusion) -> Tensor:
    """Compute the fused GEMM in plain torch, at about its inputs' precision. A float64 result is not rounded."""
    if fusion.block_scales and fusion.scale_a is not None and fusion.scale_b is not None:
        dtype = torch.bfloat16 if a.element_size() == 1 else a.dtype
        a = scales.apply_blocks(a, fusion.scale_a, 1).to(dtype)
        b = scales.apply_blocks(b, fusion.scale_b, scales.BLOCK).to(dtype)
        fusion = fusion._replace(scale_a=None, scale_b=None)
    x = _matmul(a.exp() if fusion.pre == "exp" else a, b, fusion.tf32)
    if fusion.out_dtype == torch.int32:
        return x.int()
    x = x if x.is_floating_point() else x.float()
    for scale in (fusion.scale_a, fusion.scale_b):
        x = x if scale is None else x * scale
    x = ACTIVATIONS[fusion.act](x if fusion.bias is None else x + fusion.bias)
    x = x if fusion.residual is None else x + fusion.residual
    return x if x.dtype == torch.float64 else x.to(fusion.out_dtype)


def _matmul(a: Tensor, b: Tensor, tf32: bool) -> Tensor:
    if a.dtype == torch.int8:
        pieces = zip(a.split(_MAX_EXACT_INT8_K, -1), b.split(_MAX_EXACT_INT8_K, -2), strict=True)
        return sum(((x.float() @ w.float()).long() for x, w in pieces), torch.tensor(0))
    if a.element_size() == 1:
        return a.bfloat16() @ b.bfloat16()
    if tf32 and a.dtype == torch.float32:
        # Truncate to TF32 here, because torch itself uses TF32 only on some shapes.
        a, b = ((x.view(torch.int32) & _TF32_MASK).view(torch.float32) for x in (a, b))
    return a @ b


def baselines(a: Tensor, b: Tensor, fusion: Fusion) -> Baselines:
    """Return calls that do the same work with torch's own kernels, by name. Some shapes have none."""
    if a.element_size() == 1:
        return _quantised_baselines(a[0], b[0], fusion) if len(a) == 1 else {}
    if fusion.tf32:
        # torch would use TF32 only under a setting that affects the whole process.
        return {}
    if len(a) > 1 or fusion.scale_a is not None or fusion.pre != "none" or fusion.out_dtype != a.dtype:
        return {"eager": lambda: reference(a, b, fusion)}
    x, w, bias, act = a[0], b[0], fusion.bias, fusion.act

    def linear() -> Tensor:
        return functional.linear(x, w.T, bias)

    found: Baselines = {"eager": lambda: ACTIVATIONS[act](linear())}
    if act == "swiglu":
        gated = compiled(swiglu)
        found |= {"torch/eager": found["eager"], "torch/compiled": lambda: gated(linear())}
        # A model that is not accelerated runs the gate and the up projection as two layers.
        gate, up = zip(w.T.chunk(2), (None, None) if bias is None else bias.chunk(2), strict=True)
        found["torch/unfused"] = lambda: functional.silu(functional.linear(x, *gate)) * functional.linear(x, *up)
        found["eager/unfused"] = found["torch/unfused"]
    elif bias is not None and act in ("relu", "gelu_tanh"):
        found |= fused_epilogue(x.device, x, w, bias, act)
    return {name: _with_residual(call, fusion.residual) for name, call in found.items()}


def compiled(function: Any) -> Callable[..., Tensor]:
    """Return a function compiled for one shape, as a baseline."""
    # It compiles a copy, since torch runs a code object eagerly once it has compiled it for eight shapes.
    return torch.compile(types.FunctionType(function.__code__.replace(), function.__globals__), dynamic=False)


def fused_epilogue(device: torch.device, x: Tensor, w: Tensor, bias: Tensor, act: str) -> Baselines:
    """Return the vendor library's GEMM with the bias and a ReLU or tanh GELU fused in."""
    gelu = act == "gelu_tanh"
    if device.type == "xpu":
        # On XPU `_addmm_activation` runs the activation as a second kernel, and its GELU is the erf form.
        post_op, algorithm = ("gelu", "tanh") if gelu else ("relu", "")
        return {"oneDNN": lambda: torch.ops.mkldnn._linear_pointwise(x, w.T, bias, post_op, [], algorithm)}
    return {"cuBLASLt": lambda: torch._addmm_activation(bias, x, w, use_gelu=gelu)}


def _quantised_baselines(x: Tensor, w: Tensor, fusion: Fusion) -> Baselines:
    if fusion.out_dtype == torch.int32:
        return {"_int_mm": lambda: torch._int_mm(x, w)}
    if x.dtype == torch.int8 or fusion.scale_a is None or fusion.scale_b is None:
        return {}
    scale_a, scale_b = (scale[0] if scale.dim() else scale for scale in (fusion.scale_a, fusion.scale_b))

    def scaled() -> Tensor:
        # Without fast accumulation it promotes its sums to fp32 as often as our kernel does.
        y = torch._scaled_mm(x, w, scale_a, scale_b, fusion.bias, out_dtype=fusion.out_dtype, use_fast_accum=False)
        return ACTIVATIONS[fusion.act](y)

    return {"_scaled_mm": _with_residual(scaled, fusion.residual)}


def _with_residual(call: Callable[[], Tensor], residual: Tensor | None) -> Callable[[], Tensor]:
    return call if residual is None else lambda: call().add_(residual[0])
