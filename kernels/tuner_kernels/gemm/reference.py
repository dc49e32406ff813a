"""The fused GEMM in plain torch, at about the precision of its inputs."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from tuner_kernels.gemm.fusion import Fusion

# This many int8 products sum exactly in fp32. GPUs have no integer matmul for every shape.
_EXACT_TERMS = 1024
_TF32_BITS = -(1 << 13)


def swiglu(x: Tensor) -> Tensor:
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
    """A float64 result is left unrounded."""
    x = _product(a.exp() if fusion.pre == "exp" else a, b, fusion.tf32)
    if fusion.out_dtype == torch.int32:
        return x.int()
    x = x if x.is_floating_point() else x.float()
    for scale in (fusion.scale_a, fusion.scale_b):
        x = x if scale is None else x * scale
    x = ACTIVATIONS[fusion.act](x if fusion.bias is None else x + fusion.bias)
    x = x if fusion.residual is None else x + fusion.residual
    return x if x.dtype == torch.float64 else x.to(fusion.out_dtype)


def _product(a: Tensor, b: Tensor, tf32: bool) -> Tensor:
    if a.dtype == torch.int8:
        pieces = zip(a.split(_EXACT_TERMS, -1), b.split(_EXACT_TERMS, -2), strict=True)
        return sum(((x.float() @ w.float()).long() for x, w in pieces), torch.tensor(0))
    if a.element_size() == 1:
        return a.bfloat16() @ b.bfloat16()
    if tf32 and a.dtype == torch.float32:
        # Cut here, because torch uses TF32 only on the shapes that it chooses.
        a, b = ((x.view(torch.int32) & _TF32_BITS).view(torch.float32) for x in (a, b))
    return a @ b
