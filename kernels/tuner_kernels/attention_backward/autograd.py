"""Connects the attention ops to autograd. They come here only when a gradient is needed."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from tuner_kernels.attention.arguments import is_fp8
from tuner_kernels.attention.inputs import ScoreOptions
from tuner_kernels.attention_backward.op import attn_backward


class Sequences(NamedTuple):
    """How tokens are packed and tagged, in the order of the torch ops' arguments. A dense batch has the defaults."""

    cu_q: Tensor | None = None
    used_q: Tensor | None = None
    cu_k: Tensor | None = None
    used_k: Tensor | None = None
    q_tags: Tensor | None = None
    k_tags: Tensor | None = None
    upper: bool = False
    longest: int = 0


def is_needed(q: Any, k: Any, v: Any, sinks: Any = None, slopes: Any = None, **unsupported: Any) -> bool:
    """Return whether a call needs a gradient. Raise if it does, and has fp8 inputs or an `unsupported` option."""
    if not torch.is_grad_enabled():
        return False
    if getattr(slopes, "requires_grad", False):
        raise NotImplementedError("alibi_slopes requires a gradient, and the backward pass gives it none: detach it")
    if not any(getattr(x, "requires_grad", False) for x in (q, k, v, sinks)):
        return False
    used = [name for name, value in unsupported.items() if value is not None]
    if is_fp8(q) or is_fp8(k) or is_fp8(v):
        used.append("fp8 inputs")
    if used:
        raise NotImplementedError(
            f"an input requires a gradient, and attention with {used[0]} has no backward pass: use torch.no_grad()"
        )
    return True


def detached(needs_gradient: bool, *values: Any) -> tuple[Any, ...]:
    """Return the values for the forward ops' argument checks, which refuse a tensor that needs a gradient."""
    return tuple(x.detach() if isinstance(x, Tensor) else x for x in values) if needs_gradient else values


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sinks: Tensor | None,
    sequences: Sequences,
    scores: ScoreOptions,
    deterministic: bool,
    with_lse: bool,
    config: str | None,
) -> Any:
    """Return the output of attention on checked arguments, and its log-sum-exp if wanted, with a backward pass."""
    if any(isinstance(x, Tensor) and x.requires_grad for x in (scores.scale, scores.softcap)):
        raise NotImplementedError("softmax_scale and softcap get no gradient: detach them, or multiply q by the scale")
    *indices, upper, longest = sequences
    tensors: tuple[Any, ...] = (q, k, v, sinks, scores.slopes, *indices)
    if torch.compiler.is_dynamo_compiling():
        # torch.compile cannot pass one tensor to an autograd function twice, as when cu_seqlens_k is cu_seqlens_q.
        tensors = tuple(None if x is None else x.view_as(x) for x in tensors)
    numbers = upper, longest, scores.scale, scores.left, scores.right, scores.softcap, scores.chunk
    return _Attention.apply(*tensors, *numbers, bool(deterministic), with_lse, config)


class _Attention(torch.autograd.Function):
    """Runs a forward op, and keeps its inputs, output and log-sum-exp for the backward op."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, *others: Any) -> Any:
        slopes, *indices, upper, longest, scale, left, right, softcap, chunk, deterministic, with_lse, config = others
        # No descales and no `out`, and always the log-sum-exp.
        options = scale, left, right, softcap, chunk, sinks, slopes, None, None, None, None, True, config
        cu_q, used_q, cu_k, used_k, q_tags, k_tags = indices
        if cu_q is None:
            out, lse = torch.ops.tuner.attn(q, k, v, *options)
        else:
            packing, pages = (cu_q, used_q, cu_k, used_k), None
            out, lse = torch.ops.tuner.attn_varlen(q, k, v, *packing, pages, q_tags, k_tags, upper, longest, *options)
        ctx.save_for_backward(sinks, out, lse, q, k, v, slopes, *indices)
        ctx.options = upper, longest, scale, left, right, softcap, chunk, deterministic
        return (out, lse) if with_lse else out

    @staticmethod
    def backward(ctx: Any, dout: Tensor, dlse: Tensor | None = None) -> tuple[Tensor | None, ...]:
        sinks, *saved = ctx.saved_tensors
        gradients = _NotDifferentiable.apply if torch.is_grad_enabled() else _gradients
        found = gradients(sinks if ctx.needs_input_grad[3] else None, dout, dlse, *saved, *ctx.options)
        return *found, *[None] * (len(ctx.needs_input_grad) - len(found))


def _gradients(
    sinks: Tensor | None, dout: Tensor, dlse: Tensor | None, out: Tensor, lse: Tensor, *others: Any
) -> tuple[Tensor, ...]:
    """Return the gradients of q, k and v, and of the sinks if they are given."""
    dq, dk, dv, delta = attn_backward(dout, dlse, out, lse, *others, sinks is not None)
    if sinks is None:
        return dq, dk, dv
    # A sink is a key whose value is zero. Rows that no sequence uses have a log-sum-exp of -inf, and no delta.
    terms = torch.where(lse > -torch.inf, (sinks[:, None] - lse).exp() * -delta, 0)
    return dq, dk, dv, terms.sum((0, 2) if terms.dim() == 3 else 1).to(sinks.dtype)


class _NotDifferentiable(torch.autograd.Function):
    """Computes the gradients under `create_graph`, where they would otherwise pass for constants."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, ...]:
        return _gradients(*arguments)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> None:
        raise NotImplementedError("attention has no double backward: use torch's math attention for second derivatives")
