"""The same work through torch's own kernels."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from tuner_kernels.gemm.fusion import Fusion
from tuner_kernels.gemm.reference import ACTIVATIONS, reference, swiglu

Peers = dict[str, Callable[[], Tensor]]


def peers(a: Tensor, b: Tensor, fusion: Fusion) -> Peers:
    if a.element_size() == 1:
        return _quantised(a[0], b[0], fusion) if len(a) == 1 else {}
    if fusion.tf32:
        # Torch's side would need a setting that holds for the whole process.
        return {}
    if len(a) > 1 or fusion.scale_a is not None or fusion.pre != "none" or fusion.out_dtype != a.dtype:
        return {"eager": lambda: reference(a, b, fusion)}
    x, w, bias, act = a[0], b[0], fusion.bias, fusion.act

    def linear() -> Tensor:
        return functional.linear(x, w.T, bias)

    found: Peers = {"eager": lambda: ACTIVATIONS[act](linear())}
    if act == "swiglu":
        compiled = torch.compile(swiglu, dynamic=False)
        found |= {"torch/eager": found["eager"], "torch/compiled": lambda: compiled(linear())}
    elif bias is not None and act in ("relu", "gelu_tanh"):
        found |= fused_epilogue(x.device, x, w, bias, act)
    return {name: _then_add(call, fusion.residual) for name, call in found.items()}


def fused_epilogue(device: torch.device, x: Tensor, w: Tensor, bias: Tensor, act: str) -> Peers:
    """Returns the vendor library's GEMM with the bias and a ReLU or tanh GELU fused in."""
    gelu = act == "gelu_tanh"
    if device.type == "xpu":
        # On XPU `_addmm_activation` runs the activation as a second kernel, and its GELU is the erf form.
        post_op, algorithm = ("gelu", "tanh") if gelu else ("relu", "")
        return {"oneDNN": lambda: torch.ops.mkldnn._linear_pointwise(x, w.T, bias, post_op, [], algorithm)}
    return {"cuBLASLt": lambda: torch._addmm_activation(bias, x, w, use_gelu=gelu)}


def _quantised(x: Tensor, w: Tensor, fusion: Fusion) -> Peers:
    if fusion.out_dtype == torch.int32:
        return {"_int_mm": lambda: torch._int_mm(x, w)}
    if x.dtype == torch.int8 or fusion.scale_a is None or fusion.scale_b is None:
        return {}
    scale_a, scale_b = (scale[0] if scale.dim() else scale for scale in (fusion.scale_a, fusion.scale_b))

    def scaled() -> Tensor:
        # Without fast accumulation it moves its sums into fp32 as often as ours does.
        y = torch._scaled_mm(x, w, scale_a, scale_b, fusion.bias, out_dtype=fusion.out_dtype, use_fast_accum=False)
        return ACTIVATIONS[fusion.act](y)

    return {"_scaled_mm": _then_add(scaled, fusion.residual)}


def _then_add(call: Callable[[], Tensor], residual: Tensor | None) -> Callable[[], Tensor]:
    return call if residual is None else lambda: call().add_(residual[0])
