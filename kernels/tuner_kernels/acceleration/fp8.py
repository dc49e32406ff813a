"""Recognises transformers' block-scaled fp8 weights, and replaces the `forward` of its `FP8Linear`."""

from typing import Any

import torch
from torch import Tensor, nn

from tuner_kernels.acceleration.decisions import can_take, may_win, use_ours
from tuner_kernels.acceleration.layers import Override
from tuner_kernels.gemm.op import fused_gemm
from tuner_kernels.gemm.quantize import FP8
from tuner_kernels.gemm.scales import BLOCK, blocks

# The shape keys of a call with such weights.
KEYS = {"dtype": "fp8", "scales": "block"}


class Fp8LinearForward(Override):
    """Quantises the input by blocks, and multiplies it by the layer's fp8 weight."""

    def __init__(self, module: nn.Module, force: bool) -> None:
        super().__init__(module)
        self.force = force

    def __call__(self, input: Tensor) -> Tensor:
        layer = self.module()
        if not ((self.force or may_win("gemm")) and self._applies(layer, input)):
            return type(layer).forward(layer, input)
        a, scale_a = torch.ops.tuner.quantize(input.reshape(-1, input.shape[-1]), True)
        scale_b = layer.weight_scale_inv.T
        out = fused_gemm(a, layer.weight.T, bias=layer.bias, scale_a=scale_a, scale_b=scale_b, out_dtype=input.dtype)
        return out.view(*input.shape[:-1], -1)

    def _applies(self, layer: Any, x: Tensor) -> bool:
        (n, k), bias = layer.weight.shape, layer.bias
        if not (can_take(x, bias, any_dtype=True) and x.dim() and x.shape[-1] == k and x.numel()):
            return False
        sizes, keys = {"m": x.shape[:-1].numel(), "n": n, "k": k}, KEYS | {"bias": int(bias is not None)}
        return has_block_scales(layer, x, ("weight", "weight_scale_inv")) and use_ours(
            "gemm", x, sizes, keys, self.force
        )


def is_fp8_linear(module: nn.Module) -> bool:
    """Return whether a module is exactly transformers' `FP8Linear`, with its own `forward`."""
    kind = type(module)
    return (
        kind.__name__ == "FP8Linear" and kind.__module__.startswith("transformers.") and "forward" not in vars(module)
    )


def has_block_scales(module: Any, x: Tensor, *names: tuple[str, str]) -> bool:
    """Return whether each named weight is fp8 with fp32 block scales, and the module scales x at each call."""
    block_size, scheme = getattr(module, "block_size", None) or (), getattr(module, "activation_scheme", None)
    if tuple(block_size) != (BLOCK, BLOCK) or scheme != "dynamic":
        return False
    for weight, scale in ([getattr(module, name) for name in pair] for pair in names):
        *experts, rows, cols = weight.shape
        if (weight.dtype, scale.dtype) != (FP8, torch.float32) or not can_take(x, weight, scale, any_dtype=True):
            return False
        if scale.shape != (*experts, blocks(rows), blocks(cols)):
            return False
    return True
