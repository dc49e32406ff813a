"""Compiled FlexAttention under the same block mask: the peer of `attn-sparse`. It appends and rotates nothing."""

import functools
from typing import Any

import torch
from torch import Tensor

from tuner_kernels.attention import reference
from tuner_kernels.attention.cache import Cache, Rotary
from tuner_kernels.attention.launch import Layouts
from tuner_kernels.attention.peers import Peers


def peers(
    q: Tensor, k: Tensor, v: Tensor, cache: Cache, layouts: Layouts, lengths: Tensor, prompt: bool,
    rotary: Rotary | None, scale: float,
) -> Peers:  # fmt: skip
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    if rotary:
        return {}
    (_, sq, h, _), sk, block = q.shape, cache.capacity, layouts.block
    cache.k[:, sk - sq :], cache.v[:, sk - sq :] = k, v
    listed = reference.block_masks(layouts)

    def seen(_: Tensor, head: Tensor, i: Tensor, j: Tensor) -> Tensor:
        p = i + sk - sq
        return (j <= p) & listed[head % len(listed), p.clamp_max(sk - 1) // block, j.clamp_max(sk - 1) // block]

    mask = create_block_mask(seen, None, h, sq, sk, q.device, BLOCK_SIZE=block)
    operands = [x.transpose(1, 2).contiguous() for x in (q, cache.k, cache.v)]
    # Each shape and tile is a new compile, and past its limit on those torch would quietly run uncompiled.
    torch.compiler.reset()
    compiled: Any = torch.compile(flex_attention, dynamic=False, fullgraph=True)

    def call(options: dict[str, Any]) -> Tensor:
        return compiled(*operands, block_mask=mask, scale=scale, enable_gqa=True, kernel_options=options).transpose(
            1, 2
        )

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
