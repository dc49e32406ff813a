"""Checks of the attention ops' arguments."""

from collections.abc import Sequence
from typing import Any

import torch

from tuner_kernels.attention.keys import check_heads
from tuner_kernels.attention.scoring import Scoring
from tuner_kernels.dispatch import check_tensors

# FlashAttention's options that we lack, each with the value that asks for nothing.
_LACKING = {
    "alibi_slopes": None,
    "attention_chunk": 0,
    "dropout_p": 0.0,
    "k_descale": None,
    "q_descale": None,
    "qv": None,
    "sm_margin": 0,
    "v_descale": None,
}


def refuse_lacking(options: dict[str, Any]) -> None:
    for name, value in options.items():
        if name not in _LACKING:
            raise TypeError(f"unexpected keyword argument {name!r}")
        if isinstance(value, torch.Tensor) or value != _LACKING[name]:
            raise NotImplementedError(f"{name} is not supported: leave it at {_LACKING[name]}")


def check_qkv(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, q_rank: int, kv_rank: int) -> None:
    check_tensors(q=q, k=k, v=v)
    for name, x, rank in (("q", q, q_rank), ("k", k, kv_rank), ("v", v, kv_rank)):
        if x.dim() != rank:
            raise ValueError(f"{name} must have {rank} dimensions, the last two heads and head size, not {x.dim()}")
    if k.shape[:-1] != v.shape[:-1]:
        raise ValueError(f"k is {list(k.shape)} and v is {list(v.shape)}: only their head sizes may differ")
    if q.shape[-1] != k.shape[-1]:
        raise ValueError(f"q has head size {q.shape[-1]} and k has {k.shape[-1]}: they must match")
    check_heads({"h": q.shape[-2], "hkv": k.shape[-2], "d": q.shape[-1], "dv": v.shape[-1]})


def scoring(d: int, softmax_scale: float | None, causal: bool, window_size: Sequence[int], softcap: float) -> Scoring:
    if softcap < 0:
        raise ValueError(f"softcap is {softcap}: it must be positive, or 0 for none")
    left, right = window_size
    return Scoring(d**-0.5 if softmax_scale is None else softmax_scale, left, 0 if causal else right, softcap)
