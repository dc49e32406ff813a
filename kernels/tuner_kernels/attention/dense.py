"""`flash_attn_func`: attention for a batch of sequences of one length."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tuner_kernels.attention import arguments, shapes
from tuner_kernels.attention.inputs import ScoreOptions
from tuner_kernels.attention.templates import attn
from tuner_kernels.runtime import autocast, dispatch, plans


@plans.planned(growing={"k": 1, "v": 1})
def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    return_attn_probs: bool = False,
    config: dispatch.ConfigOverride = None,
    **others: Any,
) -> Any:
    """Compute attention of q [b, sq, h, d] over k [b, sk, hkv, d] and v [b, sk, hkv, dv], as FlashAttention-3 does.

    Returns [b, sq, h, dv], and with `return_attn_probs` also the log-sum-exp [b, h, sq]. Masks align bottom-right.
    """
    arguments.check_other_options(others)
    q, k, v = autocast.cast(autocast.dtype_for(q), q, k, v)
    arguments.check_qkv(q, k, v, q_rank=4, kv_rank=4)
    arguments.check_batch(q.shape[0], k=k)
    options = arguments.score_options(q.shape[-1], softmax_scale, causal, window_size, softcap, attention_chunk)
    out, lse = torch.ops.tuner.attn(q, k, v, *options, return_attn_probs, dispatch.serialize_config(config))
    return (out, lse) if return_attn_probs else out


def _run(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float,
    left: int,
    right: int,
    softcap: float,
    chunk: int,
    with_lse: bool,
    config: str | None,
) -> tuple[Tensor, Tensor]:
    """Implement torch.ops.tuner.attn: work out the call's shape, and launch. Return the output and log-sum-exp."""
    (b, sq, h, _), sk = q.shape, k.shape[1]
    options, lse = ScoreOptions(scale, left, right, softcap, chunk), arguments.new_lse(q, with_lse, b, h, sq)
    if q.numel() == 0 or sk == 0:
        return q.new_zeros(b, sq, h, v.shape[-1]), lse.fill_(-torch.inf)
    shape = {"b": b, "sq": sq, "sk": sk, "causal": int(right == 0)} | shapes.common_keys(q, v, options)
    return dispatch.run(attn, shape, config, q, k, v, options, lse if with_lse else None), lse


def _fake(q: Tensor, k: Tensor, v: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    (b, sq, h, _), (*_, with_lse, _config) = q.shape, others
    return q.new_empty(b, sq, h, v.shape[-1]), arguments.new_lse(q, with_lse, b, h, sq)


dispatch.register_op("attn", _run, _fake, growing={"k": 1, "v": 1})
