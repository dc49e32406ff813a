"""All that a GEMM is asked for besides its product."""

from typing import NamedTuple

import torch
from torch import Tensor


class Fusion(NamedTuple):
    out_dtype: torch.dtype
    act: str = "none"
    pre: str = "none"
    tf32: bool = False
    bias: Tensor | None = None
    residual: Tensor | None = None  # of the output's shape
    scale_a: Tensor | None = None  # broadcasts to [..., m, 1]
    scale_b: Tensor | None = None  # broadcasts to [..., 1, b's columns]


def widening(act: str) -> int:
    """How many columns of b make one of the output."""
    return 2 if act == "swiglu" else 1
