"""Torch's own attention kernels, to compare speed against."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from tuner_kernels.attention import reference
from tuner_kernels.attention.cache import Cache, Start
from tuner_kernels.attention.launch import Packing, Tags
from tuner_kernels.attention.scoring import Scoring

Peers = dict[str, Callable[[], Tensor]]


def sdpa(q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> Peers:
    causal = scoring.right == 0 and q.shape[1] > 1
    # SDPA has no window or softcap, and aligns its causal mask top-left.
    if scoring.left >= 0 or scoring.right > 0 or scoring.softcap or (causal and q.shape[1] != k.shape[1]):
        return {}
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))

    def through(backend: SDPBackend) -> Callable[[], Tensor]:
        def call() -> Tensor:
            with sdpa_kernel(backend):
                return torch.nn.functional.scaled_dot_product_attention(
                    q, k, v, is_causal=causal, scale=scoring.scale, enable_gqa=q.shape[1] != k.shape[1]
                ).transpose(1, 2)

        return call

    return {name: through(backend) for name, backend in sdpa_backends(q.device).items()}


def sdpa_backends(device: torch.device) -> dict[str, SDPBackend]:
    """Returns SDPA's fused backends on the device, by the name of the library behind each."""
    if device.type == "xpu":
        return {"oneDNN": SDPBackend.OVERRIDEABLE, "SYCL-TLA": SDPBackend.FLASH_ATTENTION}
    return {"cuDNN": SDPBackend.CUDNN_ATTENTION, "FlashAttention-2": SDPBackend.FLASH_ATTENTION}


def flash_varlen(q: Tensor, cache: Cache, packing: Packing, tags: Tags | None, scoring: Scoring) -> Peers:
    """It has no tags, so a tag mask is compared with a causal one, which is the same work."""
    if cache.page or scoring.left >= 0 or scoring.softcap:
        return {}
    cu, causal = packing.cu_q, tags is not None or scoring.right == 0
    longest = int(cu.diff().max())
    arguments = q, cache.k, cache.v, cu, cu, longest, longest, 0.0, causal, False
    name = "SYCL-TLA" if q.is_xpu else "FlashAttention-2"
    return {name: lambda: torch.ops.aten._flash_attention_forward(*arguments, scale=scoring.scale)[0]}


def decode(q: Tensor, cache: Cache, lengths: Start, leftpad: Tensor | None, scoring: Scoring) -> Peers:
    """SDPA on a contiguous cache, and a copy that moves as many bytes."""
    assert lengths.table is not None
    rows = [reference.gathered(cache, b, 0, length) for b, length in enumerate(lengths.table.tolist())]
    k, v = (torch.stack(each) for each in zip(*rows, strict=True))
    source = k.new_empty((k.numel() + v.numel()) // 2).normal_()
    target = torch.empty_like(source)
    return sdpa(q, k, v, scoring) | {"copy": lambda: target.copy_(source)}
