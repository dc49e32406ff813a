"""The backward pass's templates. Each has the shape keys and random inputs of its forward template."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tuner_kernels.attention import reference as forward_reference
from tuner_kernels.attention.inputs import KVCache
from tuner_kernels.attention.shapes import DTYPE_KEY
from tuner_kernels.attention.templates import attn, attn_varlen
from tuner_kernels.attention_backward import launch, reference
from tuner_kernels.attention_backward.configs import CONFIGS
from tuner_kernels.attention_backward.inputs import Outputs
from tuner_kernels.template import Config, Shape, sampled_rows
from tuner_kernels.version import BuiltinTemplate


def _dense_inputs(shape: Shape, device: torch.device) -> tuple[Any, ...]:
    q, k, v, options = attn.inputs(shape, device)
    outputs = _outputs(q, v, lambda: forward_reference.dense(q.float(), k.float(), v.float(), options)[1])
    return q, k, v, outputs, None, None, options


def _varlen_inputs(shape: Shape, device: torch.device) -> tuple[Any, ...]:
    q, (k, v, *_), packing, tags, options = attn_varlen.inputs(shape | {"page": 0}, device)

    def lse() -> Tensor:
        return forward_reference.varlen(q.float(), KVCache(k.float(), v.float()), packing, tags, options)[1]

    return q, k, v, _outputs(q, v, lse), packing, tags, options


def _outputs(q: Tensor, v: Tensor, compute_lse: Callable[[], Tensor]) -> Outputs:
    """Return the true log-sum-exp, with a random output and gradient.

    With the true output, a query that sees one key has a gradient of exactly zero, against which any rounding is wrong.
    """
    *batch, rows, h, _ = q.shape
    out, dout = (torch.randn((*q.shape[:-1], v.shape[-1]), dtype=q.dtype, device=q.device) for _ in range(2))
    lse = q.new_empty((*batch, h, rows), dtype=torch.float32)
    return Outputs(out, lse if q.is_meta else lse.copy_(compute_lse()), dout)


def _sample(q: Tensor, k: Tensor, *others: Any) -> tuple[tuple[Any, ...], Any]:
    rows = sampled_rows(q.shape[-3], q.device), sampled_rows(k.shape[-3], q.device)
    return (q, k, *others, rows), functools.partial(reference.select_rows, rows)


def _launch_variants(config: Config, *inputs: Any) -> None:
    for deterministic in (False, True):
        launch.backward(config, *inputs, deterministic=deterministic)  # type: ignore[misc]


def _backward_of(forward: BuiltinTemplate, **fields: Any) -> BuiltinTemplate:
    flops, moved, check_shape = forward.flops, forward.bytes, forward.check_shape
    assert flops and moved and check_shape
    return BuiltinTemplate(
        version=1,
        shape={name: key for name, key in forward.shape.items() if name != "page"} | DTYPE_KEY,
        short_form=forward.short_form,
        derive=forward.derive,
        length_keys=forward.length_keys,
        resized=forward.resized,
        example=forward.example,
        check_shape=lambda shape: check_shape(shape | {"page": 0}),
        **CONFIGS.template_fields(),
        host_knobs=("SPLITS",),
        launch=launch.backward,
        launch_variants=_launch_variants,
        reference=reference.gradients,
        sample=_sample,
        # Five products, as FlashAttention counts them: three are as wide as a key, and two as a value.
        flops=lambda s: flops(s) * (3 * s["d"] + 2 * s["dv"]) / (s["d"] + s["dv"]),
        # Each tensor of the forward pass, and its gradient.
        bytes=lambda s: 2 * moved(s),
        peers=reference.peers,
        **fields,
    )


attn_bwd = _backward_of(attn, name="attn-bwd", inputs=_dense_inputs)
attn_varlen_bwd = _backward_of(attn_varlen, name="attn-varlen-bwd", inputs=_varlen_inputs)

TEMPLATES = (attn_bwd, attn_varlen_bwd)
