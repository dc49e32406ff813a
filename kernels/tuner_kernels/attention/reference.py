"""Attention in plain torch, in the dtype of its inputs."""

import torch

from tuner_kernels.attention.scoring import Scoring

_SCORES_AT_ONCE = 2**27


def softmax_product(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, seen: torch.Tensor, scoring: Scoring
) -> tuple[torch.Tensor, torch.Tensor]:
    """One sequence: q [sq, h, d], k and v [sk, hkv, d], and a mask that broadcasts to [h, sq, sk]."""
    (sq, h, d), (sk, hkv, dv) = q.shape, v.shape
    rows = h // hkv * sq
    s = (q.transpose(0, 1).reshape(hkv, rows, d) @ k.permute(1, 2, 0)).view(h, sq, sk) * scoring.scale
    if scoring.softcap:
        s = scoring.softcap * torch.tanh(s / scoring.softcap)
    s = s.masked_fill_(~seen, -torch.inf)
    p = s.softmax(-1).masked_fill_(~seen.any(-1, keepdim=True), 0)
    out = p.view(hkv, rows, sk) @ v.transpose(0, 1)
    return out.view(h, sq, dv).transpose(0, 1), s.logsumexp(-1)


def banded(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, positions: torch.Tensor, scoring: Scoring
) -> tuple[torch.Tensor, torch.Tensor]:
    """One sequence whose queries stand at `positions`, a few rows at a time."""
    keys = torch.arange(len(k), device=q.device)
    step = max(_SCORES_AT_ONCE // max(len(k) * q.shape[1], 1), 1)
    parts = []
    for rows, p in zip(q.split(step), positions.split(step), strict=True):
        ahead = keys - p[:, None]
        seen = ((ahead <= scoring.right) | (scoring.right < 0)) & ((-ahead <= scoring.left) | (scoring.left < 0))
        parts.append(softmax_product(rows, k, v, seen, scoring))
    return torch.cat([out for out, _ in parts]), torch.cat([lse for _, lse in parts], 1)


def dense(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, scoring: Scoring, rows: torch.Tensor | None = None
) -> tuple[torch.Tensor, torch.Tensor]:
    """Output [b, sq, h, dv] and log-sum-exp [b, h, sq], of every query row or just `rows`."""
    rows = torch.arange(q.shape[1], device=q.device) if rows is None else rows
    positions = rows + k.shape[1] - q.shape[1]
    results = [banded(q[b, rows], k[b], v[b], positions, scoring) for b in range(len(q))]
    return torch.stack([out for out, _ in results]), torch.stack([lse for _, lse in results])
