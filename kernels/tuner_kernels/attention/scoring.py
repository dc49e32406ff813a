"""How scores are made and which of them count, in the form that launchers and references share."""

from typing import Any, NamedTuple

import torch


class Scoring(NamedTuple):
    """Position p sees keys p - left to p + right, and only in its own chunk.

    A negative bound is no bound, and a softcap or a chunk of zero is none.
    """

    scale: float
    left: int = -1
    right: int = -1
    softcap: float = 0.0
    chunk: int = 0


def positive_scale(q: torch.Tensor, scoring: Scoring) -> tuple[torch.Tensor, Scoring]:
    """The kernels take each row's maximum before scaling it, which is only right for a positive scale."""
    if scoring.scale > 0:
        return q, scoring
    if scoring.scale < 0:
        return -q, scoring._replace(scale=-scoring.scale)
    return torch.zeros_like(q), scoring._replace(scale=1.0)


def kernel_arguments(scoring: Scoring, sq: int, sk: int) -> tuple[Any, ...]:
    """left, right, chunk, scale and softcap. The bounds are cut to the lengths so that they cannot overflow."""
    left = min(scoring.left, sk) if scoring.left >= 0 else None
    right = min(scoring.right, sq) if scoring.right >= 0 else sq
    return left, right, min(scoring.chunk, sk) or None, scoring.scale, scoring.softcap or None
