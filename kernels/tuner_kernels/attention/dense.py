"""The `attn` template and `flash_attn_func`: sequences of one length."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tuner_kernels.attention import arguments, cost, launch, peers, reference
from tuner_kernels.attention import shapes as keys
from tuner_kernels.attention.samples import normal
from tuner_kernels.attention.scoring import Scoring
from tuner_kernels.backends import Planner
from tuner_kernels.common.dtypes import itemsize
from tuner_kernels.runtime import dispatch
from tuner_kernels.sampling import sampled_rows
from tuner_kernels.template import Key, Shape
from tuner_kernels.version import BuiltinTemplate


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
    config: dispatch.Forced = None,
    **others: Any,
) -> Any:
    """Attention of q [b, sq, h, d] over k [b, sk, hkv, d] and v [b, sk, hkv, dv], as in FlashAttention-3.

    Returns [b, sq, h, dv], and with `return_attn_probs` also the log-sum-exp [b, h, sq]. Masks align bottom-right.
    """
    arguments.check_others(others)
    arguments.check_qkv(q, k, v, 4, 4)
    arguments.check_batch(q.shape[0], k=k)
    scoring = arguments.scoring(q.shape[-1], softmax_scale, causal, window_size, softcap, attention_chunk)
    out, lse = torch.ops.tuner.attn(q, k, v, *scoring, return_attn_probs, dispatch.as_text(config))
    return (out, lse) if return_attn_probs else out


def _run(
    q: Tensor, k: Tensor, v: Tensor, scale: float, left: int, right: int, softcap: float, chunk: int, with_lse: bool,
    config: str | None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    (b, sq, h, _), sk = q.shape, k.shape[1]
    scoring, lse = Scoring(scale, left, right, softcap, chunk), arguments.new_lse(q, with_lse, b, h, sq)
    if q.numel() == 0 or sk == 0:
        return q.new_zeros(b, sq, h, v.shape[-1]), lse.fill_(-torch.inf)
    shape = {"b": b, "sq": sq, "sk": sk, "causal": int(right == 0)} | keys.key_of(q, v, scoring)
    return dispatch.run(attn, shape, config, q, k, v, scoring, lse if with_lse else None), lse


def _fake(q: Tensor, k: Tensor, v: Tensor, *options: Any) -> tuple[Tensor, Tensor]:
    b, sq, h, _ = q.shape
    return q.new_empty(b, sq, h, v.shape[-1]), arguments.new_lse(q, options[-2], b, h, sq)


dispatch.define("attn", _run, _fake)


def _inputs(shape: Shape, device: torch.device) -> tuple[Any, ...]:
    q = normal(shape, device, "b", "sq", "h", "d")
    k, v = (normal(shape, device, "b", "sk", "hkv", size) for size in ("d", "dv"))
    return q, k, v, keys.scoring_of(shape, shape["causal"])


def _sample(q: Tensor, *others: Any) -> tuple[tuple[Any, ...], Any]:
    rows = sampled_rows(q.shape[1], q.device)
    return (q, *others, rows), lambda out: out[:, rows]


attn = BuiltinTemplate(
    name="attn",
    version=1,
    revisions={"xpu": 1, "hip": 1},
    shape={
        "b": Key(int, 1),
        **keys.HEADS,
        "sq": Key(int, same_as="s"),
        "sk": Key(int, same_as="s"),
        **keys.HEAD_SIZES,
        "causal": Key(int, 0, choices=(0, 1)),
        **keys.SCORES,
        **keys.DTYPE,
    },
    short_form=("b", "h", "s", "d"),
    example={"h": 2, "hkv": 1, "s": 96, "d": 32, "causal": 1},
    check_shape=keys.check_heads,
    **Planner("attention", keys.aligned, cost.dense).fields(),
    inputs=_inputs,
    launch=launch.dense,
    reference=lambda *inputs: reference.dense(*inputs)[0],
    sample=_sample,
    flops=lambda s: s["b"] * keys.flops(s, s["sq"], s["sk"], s["causal"]),
    bytes=lambda s: s["b"] * (s["sq"] * s["h"] + s["sk"] * s["hkv"]) * (s["d"] + s["dv"]) * itemsize(s["dtype"]),
    peers=peers.sdpa,
)
