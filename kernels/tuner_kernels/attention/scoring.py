"""How scores are made and which of them count, in the form that launchers and references share."""

from typing import NamedTuple

import torch


class Scoring(NamedTuple):
    """Position p sees keys p - left to p + right. A negative bound is no bound, and a zero softcap is none."""

    scale: float
    left: int = -1
    right: int = -1
    softcap: float = 0.0


def positive_scale(q: torch.Tensor, scale: float) -> tuple[torch.Tensor, float]:
    """The kernels take each row's maximum before scaling it, which is only right for a positive scale."""
    if scale > 0:
        return q, scale
    return (-q, -scale) if scale < 0 else (torch.zeros_like(q), 1.0)


def band(scoring: Scoring, sq: int, sk: int) -> tuple[int | None, int]:
    """The kernels' `left` and `right`, cut to the lengths so that they cannot overflow."""
    return min(scoring.left, sk) if scoring.left >= 0 else None, min(scoring.right, sq) if scoring.right >= 0 else sq
