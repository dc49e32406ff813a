"""Torch's own attention kernels, to compare speed against."""

from collections.abc import Callable

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from tuner_kernels.attention.scoring import Scoring

Peers = dict[str, Callable[[], torch.Tensor]]


def sdpa(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, scoring: Scoring) -> Peers:
    causal = scoring.right == 0 and q.shape[1] > 1
    # SDPA has no window or softcap, and aligns its causal mask top-left.
    if scoring.left >= 0 or scoring.right > 0 or scoring.softcap or (causal and q.shape[1] != k.shape[1]):
        return {}
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))

    def through(backend: SDPBackend) -> Callable[[], torch.Tensor]:
        def call() -> torch.Tensor:
            with sdpa_kernel(backend):
                return torch.nn.functional.scaled_dot_product_attention(
                    q, k, v, is_causal=causal, scale=scoring.scale, enable_gqa=q.shape[1] != k.shape[1]
                ).transpose(1, 2)

        return call

    return {"cuDNN": through(SDPBackend.CUDNN_ATTENTION), "FlashAttention-2": through(SDPBackend.FLASH_ATTENTION)}
