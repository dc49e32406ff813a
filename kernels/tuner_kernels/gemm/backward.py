"""The gradients of `fused_gemm`: one more launch of the same GEMM for each operand that needs one."""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from tuner_kernels.gemm.launch import Fusion, is_transposed
from tuner_kernels.gemm.reference import ACTIVATIONS
from tuner_kernels.runtime import plans
from tuner_kernels.template import Shape

_FLIPPED = {"n": "t", "t": "n"}


def differentiable_gemm(a: Tensor, b: Tensor, fusion: Fusion, config: str | None = None) -> Tensor:
    """Compute the fused GEMM of checked 16-bit or 32-bit operands, so that autograd can differentiate it.

    An activation's gradient needs its input, which the kernel does not store, so the activation runs in torch.
    """
    out_dtype, bias, residual = fusion.out_dtype, fusion.bias, fusion.residual
    if fusion.pre == "exp":
        a = a.exp().to(a.dtype)
    if fusion.scale_a is not None or fusion.scale_b is not None:
        x = _matmul(a, b, torch.float32, None, None, config)
        if (scale := fusion.scale_a) is not None:
            x = x * scale.reshape(() if scale.numel() == 1 else (*a.shape[:-1], 1))
        if (scale := fusion.scale_b) is not None:
            per_batch = scale.numel() not in (1, b.shape[-1])
            x = x * scale.reshape((*b.shape[:-2], 1, b.shape[-1]) if per_batch else (scale.numel(),))
        x = x if bias is None else x + bias
    elif fusion.act == "none":
        return _matmul(a, b, out_dtype, bias, residual, config)
    else:
        x = _matmul(a, b, torch.promote_types(a.dtype, out_dtype), bias, None, config)
    x = ACTIVATIONS[fusion.act](x)
    return (x if residual is None else x + residual).to(out_dtype)


def backward_shapes(shape: Shape) -> tuple[Shape, Shape]:
    """Return the shapes of the GEMMs that give the gradients of a and of b, for a GEMM with no activation."""
    m, n, k, (a, b) = shape["m"], shape["n"], shape["k"], shape["layout"]
    plain = shape | {"bias": 0, "residual": 0, "out": "fp32" if shape["dtype"] == "tf32" else shape["dtype"]}

    def product(rows: int, cols: int, terms: int, layout: str) -> Shape:
        return plain | {"m": rows, "n": cols, "k": terms, "layout": layout}

    return (
        product(k, m, n, b + "t") if a == "t" else product(m, k, n, "n" + _FLIPPED[b]),
        product(n, k, m, "t" + a) if b == "t" else product(k, n, m, _FLIPPED[a] + "n"),
    )


def _matmul(
    a: Tensor, b: Tensor, out_dtype: torch.dtype, bias: Tensor | None, residual: Tensor | None, config: str | None
) -> Tensor:
    """Return a @ b + bias + residual. The leading axes are flattened here, where autograd can see the views."""
    if is_dynamo_compiling():
        # torch.compile cannot pass one tensor to an autograd function twice, as in `residual=a`.
        b, residual = b.view_as(b), None if residual is None else residual.view_as(residual)
    if a.dim() == b.dim() <= 3:
        return _Matmul.apply(a, b, bias, residual, out_dtype, config)
    (*rows, k), n = a.shape, b.shape[-1]
    if b.dim() == 2:
        flat: tuple[int, ...] = (a.shape[:-1].numel(),)
    else:
        flat, b = (b.shape[:-2].numel(), rows[-1]), b.flatten(0, -3)
    residual = None if residual is None else residual.reshape(*flat, n)
    return _Matmul.apply(a.reshape(*flat, k), b, bias, residual, out_dtype, config).view(*rows, n)


class _Matmul(torch.autograd.Function):
    """Computes a @ b + bias + residual, for two matrices or two batches of them."""

    @staticmethod
    def forward(
        ctx: Any,
        a: Tensor,
        b: Tensor,
        bias: Tensor | None,
        residual: Tensor | None,
        out_dtype: torch.dtype,
        config: str | None,
    ) -> Tensor:
        # A frozen weight needs no gradient, so the input is not kept for one.
        ctx.save_for_backward(a if ctx.needs_input_grad[1] else None, b if ctx.needs_input_grad[0] else None)
        ctx.a_transposed, ctx.b_transposed, ctx.dtype = is_transposed(a), is_transposed(b), a.dtype
        ctx.sum_dtype = None if bias is None else torch.promote_types(bias.dtype, out_dtype)
        return _launch(a, b, out_dtype, bias, residual, config)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (a, b), (needs_a, needs_b, needs_bias, needs_residual) = ctx.saved_tensors, ctx.needs_input_grad[:4]
        grad_a = grad_b = None
        if needs_a or needs_b:
            # One layout for every upstream gradient, so that the GEMMs are those of `backward_shapes`.
            g = grad.to(ctx.dtype).contiguous()
            # Each gradient gets its operand's layout, or autograd would copy it to store it.
            if needs_a:
                grad_a = _product(b, g.mT).mT if ctx.a_transposed else _product(g, b.mT)
            if needs_b:
                grad_b = _product(g.mT, a).mT if ctx.b_transposed else _product(a.mT, g)
        grad_bias = grad.sum(tuple(range(grad.dim() - 1)), dtype=ctx.sum_dtype) if needs_bias else None
        return grad_a, grad_b, grad_bias, grad if needs_residual else None, None, None


def _product(a: Tensor, b: Tensor) -> Tensor:
    """Return a @ b in a backward pass. With `create_graph` it is differentiable in turn."""
    if torch.is_grad_enabled():
        return _Matmul.apply(a, b, None, None, a.dtype, None)
    return _launch(a, b, a.dtype, None, None, None)


@plans.planned()
def _launch(
    a: Tensor, b: Tensor, out_dtype: torch.dtype, bias: Tensor | None, residual: Tensor | None, config: str | None
) -> Tensor:
    return torch.ops.tuner.gemm(a, b, out_dtype, "none", "none", bias, residual, None, None, config)
