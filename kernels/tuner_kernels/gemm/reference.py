"""The fused GEMM in plain torch, in the dtype of its inputs."""

from collections.abc import Callable

import torch
from torch.nn import functional

ACTIVATIONS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "none": lambda x: x,
    "relu": functional.relu,
    "gelu": functional.gelu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "silu": functional.silu,
}


def reference(a: torch.Tensor, b: torch.Tensor, bias: torch.Tensor | None, act: str) -> torch.Tensor:
    product = a @ b
    return ACTIVATIONS[act](product if bias is None else product + bias)
