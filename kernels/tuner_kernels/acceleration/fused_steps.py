"""The fused steps of a rewritten `forward`. Each runs our kernel if it can and should, and else the original code."""

import contextlib
import functools
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from tuner_kernels.acceleration.decisions import choose_gemm, may_win, use_attention
from tuner_kernels.acceleration.layers import call_linear, can_skip, layout_of, linear_with, stacked_with, torch_linear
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


class Activated:
    """Computes act(layer(x)), act(gate(x)) * up(x), or the latter from one layer that holds both halves."""

    def __init__(self, layers: list[nn.Module], activation: nn.Module | str, form: str, force: bool) -> None:
        self.layers, self.form, self.force = layers, form, force
        # A function is kept by name, so that this can be pickled.
        self.activation = activation
        self.skipped = layers if isinstance(activation, str) else [*layers, activation]
        plain = activation if isinstance(activation, str) else activation_name(activation.forward)
        self.act = str(plain) if form == "plain" else "swiglu"
        first: Any = layers[0]
        self.n, self.bias, self.layout = first.weight.shape[0], first.bias is not None, layout_of(first)

    def run(self, x: Tensor) -> Tensor:
        """Return the step's output."""
        layers, form, layout = self.layers, self.form, self.layout
        # Skipping `nn.Module.__call__` more than pays for the checks, also when torch's kernels run.
        direct = can_skip(self.skipped)
        may_fuse = direct and (self.force or may_win("gemm")) and not (torch.is_grad_enabled() and x.requires_grad)
        if may_fuse and form != "gated":
            if (out := linear_with(layers[0], x, layout, self.act, self.force)) is not None:
                return out
        elif (
            may_fuse
            and type(x) is Tensor
            and not x.is_nested
            and choose_gemm(x, self.n, "nt", self.bias, "swiglu", self.force) == "ours"
            and (out := stacked_with(layers, x, "swiglu", self.force)) is not None
        ):
            return out
        activation = self.activation
        if isinstance(activation, str):
            activate = ACTIVATIONS[activation]
        else:
            activate = activation.forward if direct else activation
        # A backward pass needs the activation's input, so in training our GEMM can only run without it.
        linear = functools.partial(call_linear, force=self.force) if torch.is_grad_enabled() else torch_linear
        first = linear(layers[0], x, layout) if direct else layers[0](x)
        if form == "plain":
            return activate(first)
        if form == "gated":
            return activate(first) * (linear(layers[1], x, layout) if direct else layers[1](x))
        gate, up = first.chunk(2, dim=-1)
        return activate(gate) * up


class Attention:
    """Computes `F.scaled_dot_product_attention`."""

    def __init__(self, force: bool) -> None:
        self.force = force

    def run(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Tensor:
        """Return the step's output."""
        if (
            attn_mask is None
            and not dropout_p
            and not query.is_nested
            and query.dim() == key.dim() == value.dim() == 4
            and (enable_gqa or query.shape[1] == key.shape[1])
            # torch lays its output out like the query. Ours has heads inside tokens, so the query must too.
            and (query.shape[2] == 1 or query.stride(1) < query.stride(2))
            and (out := unmasked_attention(query, key, value, is_causal, scale, self.force)) is not None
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
