"""Sorts (token, expert) pairs by expert, in the layout that vLLM's kernel reads.

vLLM does this with a compiled op before it launches the kernel. Here it is done once for a shape, outside the timing.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from tuner_kernels.common.operands import cdiv


class SortedPairs(NamedTuple):
    """The pairs in tiles of equal height. Each tile belongs to one expert."""

    pairs: Tensor  # indices into the flat `topk_ids`. Padding holds their count
    tile_experts: Tensor
    padded_count: Tensor  # how much of `pairs` is in use


def sort_pairs(topk_ids: Tensor, all_experts: int, rows: int) -> SortedPairs:
    """Sort the pairs into tiles of that many rows, and leave out those of expert -1.

    `all_experts` includes other ranks' experts, since vLLM sizes the buffers, and so the kernel's grid, for them too.
    """
    count = topk_ids.numel()
    size = count + min(count, all_experts) * (rows - 1)
    result = SortedPairs(*(topk_ids.new_empty(n, dtype=torch.int32) for n in (size, cdiv(size, rows), 1)))
    if topk_ids.is_meta:
        return result
    experts, order = topk_ids.flatten().long().sort(stable=True)
    experts, order = experts[experts >= 0], order[experts >= 0]
    counts = experts.bincount(minlength=all_experts)
    padding = -counts % rows
    # Each pair moves back by the padding of the experts before its own.
    places = torch.arange(len(order), device=order.device) + (padding.cumsum(0) - padding)[experts]
    result.pairs.fill_(count)[places] = order.int()
    tile_experts = torch.repeat_interleave((counts + padding) // rows)
    result.tile_experts.fill_(-1)[: len(tile_experts)] = tile_experts
    result.padded_count.fill_(len(tile_experts) * rows)
    return result
