"""`flash_attn_func`: attention for a batch of sequences of one length."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tuner_kernels.attention import arguments, options, outputs, shapes
from tuner_kernels.attention.inputs import ScoreOptions
from tuner_kernels.attention.templates import attn
from tuner_kernels.attention_backward import autograd
from tuner_kernels.runtime import autocast, dispatch, plans


@plans.planned(growing={"k": 1, "v": 1})
def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Sequence[int] | None = (-1, -1),
    attention_chunk: int | None = 0,
    softcap: float | None = 0.0,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
    *,
    return_softmax_lse: bool = False,
    sinks: Tensor | None = None,
    s_aux: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    out: Tensor | None = None,
    config: dispatch.ConfigOverride = None,
    **others: Any,
) -> Any:
    """Compute attention of q [b, sq, h, d] over k [b, sk, hkv, d] and v [b, sk, hkv, dv], as FlashAttention-3 does.

    Returns [b, sq, h, dv], and with `return_attn_probs` also the log-sum-exp [b, h, sq]. Masks align bottom-right.
    q, k, v and `sinks` have gradients, which with `deterministic` are the same bits on every run.
    """
    options.check_others(others, qv)
    descales = options.descales_of((q, k, v), (q_descale, k_descale, v_descale))
    sinks = options.resolve_alias(sinks=sinks, s_aux=s_aux)
    needs_grad = autograd.is_needed(q, k, v, sinks, alibi_slopes, out=out)
    q, k, v = arguments.widen_fp8(q, out, k, v)
    q, k, v = autocast.cast(autocast.dtype_for(q), q, k, v)
    inputs = q, k, v, sinks
    q, k, v, sinks = autograd.detached(needs_grad, *inputs)
    arguments.check_qkv(q, k, v, q_rank=4, kv_rank=4)
    arguments.check_batch(q.shape[0], k=k)
    scores = options.score_options(q.shape[-1], softmax_scale, causal, window_size, softcap, attention_chunk)
    scores = options.with_tensors(scores, q, q.shape[0], k.shape[2], sinks, alibi_slopes, descales)
    written, with_lse = outputs.writable_out(out, q, v.shape[-1], None), bool(return_attn_probs or return_softmax_lse)
    override = dispatch.serialize_config(config)
    if needs_grad:
        return autograd.attention(*inputs, autograd.Sequences(), scores, deterministic, with_lse, override)
    op = torch.ops.tuner.attn if written is None else torch.ops.tuner.attn_out
    result, lse = op(q, k, v, *scores, written, with_lse, override)
    result = outputs.final_out(result, out, written, None)
    return (result, lse) if with_lse else result


def _run(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float,
    left: int,
    right: int,
    softcap: float,
    chunk: int,
    sinks: Tensor | None,
    slopes: Tensor | None,
    q_descale: Tensor | None,
    k_descale: Tensor | None,
    v_descale: Tensor | None,
    out: Tensor | None,
    with_lse: bool,
    config: str | None,
) -> tuple[Tensor, Tensor]:
    """Implement torch.ops.tuner.attn: work out the call's shape, and launch. Return the output and log-sum-exp."""
    (b, sq, h, _), sk = q.shape, k.shape[1]
    scores = ScoreOptions(scale, left, right, softcap, chunk, sinks, slopes, q_descale, k_descale, v_descale)
    lse = outputs.new_lse(q, with_lse, b, h, sq)
    if q.numel() == 0 or sk == 0:
        return outputs.without_keys(q, v.shape[-1], out, lse, scores)
    shape = {"b": b, "sq": sq, "sk": sk, "causal": int(right == 0)} | shapes.common_keys(q, v, scores)
    result = dispatch.run(attn, shape, config, q, k, v, scores, lse if with_lse else None, out)
    return outputs.op_output(result, out), lse


def _fake(q: Tensor, k: Tensor, v: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    (b, sq, h, _), (*_, out, with_lse, _config) = q.shape, others
    return outputs.op_output(q.new_empty(b, sq, h, v.shape[-1]), out), outputs.new_lse(q, with_lse, b, h, sq)


outputs.register_with_out("attn", _run, _fake, growing={"k": 1, "v": 1})
