"""`torch.ops.tuner.attn_backward`: works out a backward call's shape, and launches it with that shape's config."""

import torch
from torch import Tensor

from tuner_kernels.attention import arguments, shapes
from tuner_kernels.attention.inputs import KVCache, Packing, ScoreOptions, Tags
from tuner_kernels.attention_backward.inputs import Outputs
from tuner_kernels.attention_backward.templates import attn_bwd, attn_varlen_bwd
from tuner_kernels.backends import hardware_of
from tuner_kernels.hardware import Hardware
from tuner_kernels.runtime import dispatch, key_lengths, tracing
from tuner_kernels.runtime.symbols import concrete
from tuner_kernels.template import Shape, Template


def _run(
    dout: Tensor,
    dlse: Tensor | None,
    out: Tensor,
    lse: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    slopes: Tensor | None,
    cu_q: Tensor | None,
    used_q: Tensor | None,
    cu_k: Tensor | None,
    used_k: Tensor | None,
    q_tags: Tensor | None,
    k_tags: Tensor | None,
    upper: bool,
    longest: int,
    scale: float,
    left: int,
    right: int,
    softcap: float,
    chunk: int,
    deterministic: bool,
    with_delta: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the gradients of q, k and v, and each query's delta if wanted. With no `cu_q`, q is a dense batch."""
    delta = _new_delta(lse, with_delta)
    if q.numel() == 0 or k.numel() == 0 or (cu_q is not None and len(cu_q) == 1):
        delta = -dlse.contiguous() if with_delta and dlse is not None else delta.zero_()
        return q.new_zeros(q.shape), k.new_zeros(k.shape), v.new_zeros(v.shape), delta

    # A sum's gradient is expanded from one value. Descriptors cannot read that, and a copy costs less than pointers.
    dout = dout.contiguous() if 0 in dout.stride() else dout
    lse, dlse = lse.contiguous(), None if dlse is None else dlse.contiguous()
    options, packing, tags = ScoreOptions(scale, left, right, softcap, chunk, slopes=slopes), None, None
    if q_tags is not None and k_tags is not None:
        tags = Tags(q_tags.contiguous(), k_tags.contiguous(), upper)
        # `segment_attention` returns [tokens, h], and the kernels take [h, tokens].
        lse, dlse = lse.transpose(0, 1), None if dlse is None else dlse.transpose(0, 1)
    if cu_q is None:
        template, sizes = attn_bwd, {"b": len(q), "sq": q.shape[1], "sk": k.shape[1], "causal": int(right == 0)}
        shape = sizes | shapes.common_keys(q, v, options)
    else:
        packing = Packing(arguments.int32(cu_q), *map(arguments.int32, (used_q, cu_k, used_k)))
        template, shape = attn_varlen_bwd, shapes.varlen_shape(q, KVCache(k, v), len(cu_q) - 1, longest, tags, options)
        del shape["page"]
    deterministic = deterministic or tracing.setting(torch.are_deterministic_algorithms_enabled)
    inputs = q, k, v, Outputs(out, lse, dout, dlse), packing, tags, options
    override = _default_if_atomic(template, concrete(shape), hardware_of(q.device)) if deterministic else None
    dq, dk, dv = dispatch.run(template, shape, override, *inputs, deterministic, delta if with_delta else None)
    return dq, dk, dv, delta


def _default_if_atomic(template: Template, shape: Shape, hardware: Hardware) -> str | None:
    """Return the default config as an override, if the shape's row uses atomics. Without them, it was never checked."""
    if not key_lengths.choice_for(template, shape, hardware).config["ATOMIC"]:
        return None
    return dispatch.serialize_config(template.default_for(shape, hardware))


def _fake(
    dout: Tensor, dlse: Tensor | None, out: Tensor, lse: Tensor, q: Tensor, k: Tensor, v: Tensor, *others: object
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    return q.new_empty(q.shape), k.new_empty(k.shape), v.new_empty(v.shape), _new_delta(lse, bool(others[-1]))


def _new_delta(lse: Tensor, wanted: bool) -> Tensor:
    return lse.new_empty(lse.shape if wanted else (0,))


dispatch.register_op("attn_backward", _run, _fake, growing={"longest": None})
attn_backward = torch.ops.tuner.attn_backward
