"""`flash_attn_func`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tuner_kernels import dispatch
from tuner_kernels.attention import arguments, keys
from tuner_kernels.attention.dense import attn
from tuner_kernels.attention.scoring import Scoring
from tuner_kernels.dtypes import NAMES
from tuner_kernels.template import Shape


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    config: dispatch.Forced = None,
    **lacking: Any,
) -> Any:
    """Attention of q [b, sq, h, d] over k [b, sk, hkv, d] and v [b, sk, hkv, dv], as in FlashAttention-3.

    Returns [b, sq, h, dv], and with `return_attn_probs` also the log-sum-exp [b, h, sq]. Masks align bottom-right.
    `num_splits` and `pack_gqa` only ever change a schedule, which the config decides here. Results are deterministic.
    """
    arguments.refuse_lacking(lacking)
    arguments.check_qkv(q, k, v, 4, 4)
    if q.shape[0] != k.shape[0]:
        raise ValueError(f"q has batch size {q.shape[0]} and k has {k.shape[0]}: they must match")
    scoring = arguments.scoring(q.shape[-1], softmax_scale, causal, window_size, softcap)
    out, lse = torch.ops.tuner.attn(q, k, v, *scoring, return_attn_probs, dispatch.as_text(config))
    return (out, lse) if return_attn_probs else out


def _run(
    q: Tensor, k: Tensor, v: Tensor, scale: float, left: int, right: int, softcap: float, with_lse: bool,
    config: str | None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    (b, sq, h, d), (_, sk, hkv, dv) = q.shape, v.shape
    scoring, lse = Scoring(scale, left, right, softcap), _lse(q, with_lse)
    if q.numel() == 0 or sk == 0:
        return q.new_zeros(b, sq, h, dv), lse.fill_(-torch.inf)
    shape: Shape = {"b": b, "h": h, "hkv": hkv, "sq": sq, "sk": sk, "d": d, "dv": dv, "causal": int(right == 0)}
    shape |= keys.key_of(scoring) | {"dtype": NAMES[q.dtype]}
    return dispatch.run(attn, shape, config, q, k, v, scoring, lse if with_lse else None), lse


def _fake(q: Tensor, k: Tensor, v: Tensor, *options: Any) -> tuple[Tensor, Tensor]:
    return q.new_empty(*q.shape[:-1], v.shape[-1]), _lse(q, options[-2])


def _lse(q: Tensor, wanted: bool) -> Tensor:
    return q.new_empty((q.shape[0], q.shape[2], q.shape[1]) if wanted else (0,), dtype=torch.float32)


dispatch.define("attn", _run, _fake)
