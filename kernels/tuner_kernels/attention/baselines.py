"""The baselines that attention's speed is compared against: torch's own kernels on the same inputs.

Each function takes a template's inputs, and returns calls by name. It returns none if torch lacks that variant.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from tuner_kernels.attention import reference
from tuner_kernels.attention.inputs import KVCache, Layouts, Packing, Positions, Rotary, ScoreOptions, Tags

Baselines = dict[str, Callable[[], Tensor]]


def dense(q: Tensor, k: Tensor, v: Tensor, options: ScoreOptions) -> Baselines:
    """Return SDPA as torch dispatches it, and once for each of its fused backends if it needs no mask."""
    causal = options.right == 0 and q.shape[1] > 1
    # SDPA has no window or softcap, and aligns its causal mask top-left.
    if options.softcap:
        return {}
    if 0 <= options.left < k.shape[1] - 1 or options.right > 0 or (causal and q.shape[1] != k.shape[1]):
        return {"SDPA": _masked_sdpa(q, k, v, options)}
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))

    def sdpa() -> Tensor:
        return torch.nn.functional.scaled_dot_product_attention(
            q, k, v, is_causal=causal, scale=options.scale, enable_gqa=q.shape[1] != k.shape[1]
        ).transpose(1, 2)

    def with_backend(backend: SDPBackend) -> Callable[[], Tensor]:
        def call() -> Tensor:
            with sdpa_kernel(backend):
                return sdpa()

        return call

    return {"SDPA": sdpa} | {name: with_backend(backend) for name, backend in sdpa_backends(q.device).items()}


def _masked_sdpa(q: Tensor, k: Tensor, v: Tensor, options: ScoreOptions) -> Callable[[], Tensor]:
    """Return SDPA with the window as a mask. The KV heads are repeated beforehand, as CUDA's masked kernels need."""
    sq, sk, group = q.shape[1], k.shape[1], 1 if q.is_xpu else q.shape[2] // k.shape[2]
    mask = torch.ones(sq, sk, dtype=torch.bool, device=q.device)
    mask = mask if options.left < 0 else mask.triu(sk - sq - options.left)
    mask = mask if options.right < 0 else mask.tril(sk - sq + options.right)
    q, k, v = q.transpose(1, 2), *(x.transpose(1, 2).repeat_interleave(group, 1) for x in (k, v))
    return lambda: torch.nn.functional.scaled_dot_product_attention(
        q, k, v, mask, scale=options.scale, enable_gqa=q.shape[1] != k.shape[1]
    ).transpose(1, 2)


def sdpa_backends(device: torch.device) -> dict[str, SDPBackend]:
    """Return SDPA's fused backends on the device, by the name of the library behind each."""
    if device.type == "xpu":
        return {"oneDNN": SDPBackend.OVERRIDEABLE, "SYCL-TLA": SDPBackend.FLASH_ATTENTION}
    return {"cuDNN": SDPBackend.CUDNN_ATTENTION, "FlashAttention-2": SDPBackend.FLASH_ATTENTION}


def varlen(q: Tensor, cache: KVCache, packing: Packing, tags: Tags | None, options: ScoreOptions) -> Baselines:
    """Return torch's packed flash attention. It has no tags, so a causal mask, which is the same work, stands in."""
    if cache.page_size or options.left >= 0 or options.softcap:
        return {}
    cu, causal = packing.cu_q, tags is not None or options.right == 0
    longest = int(cu.diff().max())
    arguments = q, cache.k, cache.v, cu, cu, longest, longest, 0.0, causal, False
    name = "SYCL-TLA" if q.is_xpu else "FlashAttention-2"
    return {name: lambda: torch.ops.aten._flash_attention_forward(*arguments, scale=options.scale)[0]}


def decode(q: Tensor, cache: KVCache, lengths: Positions, leftpad: Tensor | None, options: ScoreOptions) -> Baselines:
    """Return SDPA on a contiguous copy of the cache, and a memory copy that moves as many bytes.

    For an fp8 cache, SDPA reads a 16-bit copy, and so does our own op, with the config that the tables give it.
    """
    from tuner_kernels.attention.decode import flash_attn_with_kvcache

    assert lengths.table is not None
    stored_bytes = cache.k.element_size()
    others: Baselines = {}
    if options.k_descale is not None and options.v_descale is not None:
        k, v = cache.k.to(q.dtype).mul_(options.k_descale[0, 0]), cache.v.to(q.dtype).mul_(options.v_descale[0, 0])
        cache = cache._replace(k=k, v=v)
        others["tuner, bf16 cache"] = functools.partial(
            flash_attn_with_kvcache,
            q,
            k,
            v,
            cache_seqlens=lengths.table,
            page_table=cache.pages,
            window_size=(options.left, options.right),
            softcap=options.softcap,
        )
    rows = [reference.gather_cache(cache, b, 0, length) for b, length in enumerate(lengths.table.tolist())]
    k, v = (torch.stack(each) for each in zip(*rows, strict=True))
    source = k.new_empty((k.numel() + v.numel()) * stored_bytes // k.element_size() // 2).normal_()
    target = torch.empty_like(source)
    return dense(q, k, v, options) | others | {"copy": lambda: target.copy_(source)}


def sparse(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cache: KVCache,
    layouts: Layouts,
    lengths: Tensor,
    prompt: bool,
    rotary: Rotary | None,
    scale: float,
) -> Baselines:
    """Return compiled FlexAttention with the same block mask, for three tile sizes. Its time leaves out the append."""
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    if rotary:
        return {}
    (_, sq, h, _), sk, block = q.shape, cache.capacity, layouts.block
    cache.k[:, sk - sq :], cache.v[:, sk - sq :] = k, v
    listed = reference.block_masks(layouts)

    def mask_mod(_: Tensor, head: Tensor, i: Tensor, j: Tensor) -> Tensor:
        p = i + sk - sq
        return (j <= p) & listed[head % len(listed), p.clamp_max(sk - 1) // block, j.clamp_max(sk - 1) // block]

    mask = create_block_mask(mask_mod, None, h, sq, sk, q.device, BLOCK_SIZE=block)
    operands = [x.transpose(1, 2).contiguous() for x in (q, cache.k, cache.v)]
    # Each shape and tile size is a recompile, and past torch's recompile limit it would silently run uncompiled.
    torch.compiler.reset()
    compiled: Any = torch.compile(flex_attention, dynamic=False, fullgraph=True)

    def call(options: dict[str, Any]) -> Tensor:
        out = compiled(*operands, block_mask=mask, scale=scale, enable_gqa=True, kernel_options=options)
        return out.transpose(1, 2)

    # Each is (BLOCK_M, BLOCK_N, num_stages).
    side = min(block, 64)
    tiles = (
        [(side, side, 3), (side, side, 2), (side, max(side // 2, 16), 3)]
        if sq > 16
        else [(16, side, 3), (16, side, 5), (side, side, 3)]
    )
    return {
        f"FlexAttention/{m}x{n}, {stages} stages": functools.partial(
            call, {"BLOCK_M": m, "BLOCK_N": n, "num_stages": stages, "num_warps": 4}
        )
        for m, n, stages in tiles
    }
