"""The fused steps of a rewritten `forward`. Each runs our kernel if it can and should, and else the original code.

Their settings are constants in the generated code. torch.compile would check an object's attributes before every call.
"""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from tuner_kernels.acceleration.decisions import choose_gemm, may_win, use_attention
from tuner_kernels.acceleration.layers import (
    call_linear,
    can_skip,
    is_conv1d,
    parameters_of,
    torch_linear,
    try_fused_linear,
    try_stacked_linear,
)
from tuner_kernels.attention.decode import flash_attn_with_kvcache
from tuner_kernels.attention.dense import flash_attn_func
from tuner_kernels.attention.shapes import uses_decode_op
from tuner_kernels.gemm.reference import ACTIVATIONS

_PROBE = (-1e4, -30.0, -7.0, -3.0, -1.5, -0.5, -0.01, 0.0, 0.01, 0.5, 1.5, 3.0, 7.0, 30.0, 1e4)


def activation_name(function: Any) -> str | None:
    """Return the GEMM's name for an elementwise function, found from its values, or None if it has none."""
    x = torch.tensor(_PROBE, dtype=torch.float64, device="cpu")
    with contextlib.suppress(Exception):
        y = function(x.clone())
        # The two forms of GELU differ by 2e-4 here.
        return next(n for n in ("relu", "gelu", "gelu_tanh", "silu") if y.allclose(ACTIVATIONS[n](x), 1e-7, 1e-7))
    return None


def linear_activation(
    module: Any, x: Tensor, names: tuple[str, ...], child: str | None, act: str, form: str, force: bool
) -> Tensor:
    """Run a module's Linear layers and their activation, as one GEMM if that is faster.

    `form` "plain" is act(layer(x)), and "gated" is act(gate(x)) * up(x). "halves" is gated too, with gate and up in
    one layer. `names` are the layers' names. `child` names the activation module, or is None for a function.
    """
    layers: list[Any] = [*map(module._modules.get, names)]
    activation = module._modules[child] if child else None
    # An adapter or a quantised layer may have taken a layer's place.
    plain = all(type(layer) is nn.Linear or is_conv1d(layer) for layer in layers)
    if not (plain and can_skip(layers if activation is None else (*layers, activation))):
        return _unfused(layers, x, ACTIVATIONS[act] if activation is None else activation, form)
    if (force or may_win("gemm")) and not (torch.is_grad_enabled() and x.requires_grad):
        if form == "gated":
            out = _fused_gate(layers, x, force)
        else:
            out = try_fused_linear(layers[0], x, act if form == "plain" else "swiglu", force)
        if out is not None:
            return out
    # Skipping `nn.Module.__call__` pays for some of the checks. A backward pass needs the activation's input, so in
    # training our GEMM can only run without it.
    run = functools.partial(call_linear, force=force) if torch.is_grad_enabled() else torch_linear
    calls = [functools.partial(run, layer) for layer in layers]
    return _unfused(calls, x, ACTIVATIONS[act] if activation is None else activation.forward, form)


def attention(
    force: bool,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Return the result of `F.scaled_dot_product_attention`."""
    if (
        attn_mask is None
        and not dropout_p
        and not query.is_nested
        and query.dim() == key.dim() == value.dim() == 4
        and (enable_gqa or query.shape[1] == key.shape[1])
        # torch lays its output out like the query. Ours has heads inside tokens, so the query must too.
        and (query.shape[2] == 1 or query.stride(1) < query.stride(2))
        and (out := unmasked_attention(query, key, value, is_causal, scale, force)) is not None
    ):
        return out.transpose(1, 2)
    return functional.scaled_dot_product_attention(
        query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
    )


def unmasked_attention(
    q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float | None, force: bool
) -> Tensor | None:
    """Return SDPA of [b, heads, s, d] tensors as [b, sq, h, dv] from our kernel, or None if torch should compute it."""
    sq, sk = q.shape[2], k.shape[2]
    # SDPA aligns a causal mask top-left, so it never reads the keys past the last query.
    if causal and sq != sk:
        if sq > sk:
            return None
        k, v, sk = k[:, :, :sq], v[:, :, :sq], sq
    decode = uses_decode_op(sq, sk)
    if not use_attention(q, k, v, (-1, 0) if causal else (-1, -1), decode, force):
        return None
    op = flash_attn_with_kvcache if decode else flash_attn_func
    return op(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), softmax_scale=scale, causal=causal)


def _fused_gate(layers: Sequence[Any], x: Tensor, force: bool) -> Tensor | None:
    if type(x) is not Tensor or x.is_nested or (found := parameters_of(layers)) is None:
        return None
    (gate, up), biases = found
    if gate.shape != up.shape or choose_gemm(x, gate.shape[0], "nt", len(biases) > 0, "swiglu", force) != "ours":
        return None
    return try_stacked_linear(*found, x, "swiglu", force)


def _unfused(layers: Sequence[Any], x: Tensor, activate: Callable[[Tensor], Tensor], form: str) -> Tensor:
    first = layers[0](x)
    if form == "plain":
        return activate(first)
    if form == "gated":
        return activate(first) * layers[1](x)
    gate, up = first.chunk(2, dim=-1)
    return activate(gate) * up
