"""Sorts tokens by expert before a layer's products, and sums each token's results after them.

A slot is one of a token's `top_k` choices. A row is a slot's place in the sorted order. A slot whose id is outside
[0, experts) belongs to another rank, and gets no row.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from tuner_kernels.backends import nvidia
from tuner_kernels.common.operands import cdiv, launcher
from tuner_kernels.moe.routing_kernels import copy_to_rows_kernel, sort_kernel, weighted_sum_kernel

_FEW_SLOTS, _MANY_SLOTS, _SLOTS_PER_WARP = 512, 4096, 256
_COLS = 1024


class SortedSlots(NamedTuple):
    """The slots in order of expert, and within an expert in order of token."""

    offsets: Tensor  # where each expert's rows end
    tokens: Tensor  # each row's token
    rows: Tensor  # each slot's row


def sort_by_expert(ids: Tensor, experts: int) -> SortedSlots:
    """Sort the slots of contiguous ids [tokens, top_k], without synchronising."""
    slots, sm = ids.numel(), nvidia.target_capability()
    found = SortedSlots(*(ids.new_empty(size, dtype=torch.int32) for size in (experts, slots, slots)))
    block = _FEW_SLOTS if slots <= _FEW_SLOTS else _MANY_SLOTS
    launcher(sort_kernel, experts, ids.device)(
        Ids=ids,
        Offsets=found.offsets,
        Tokens=found.tokens,
        Rows=found.rows,
        slots=slots,
        TOP_K=ids.shape[1],
        SM=sm,
        BLOCK=block,
        num_warps=block // _SLOTS_PER_WARP,
        **nvidia.pdl_options(sm),
    )
    return found


def copy_to_rows(x: Tensor, ids: Tensor, order: SortedSlots) -> Tensor:
    """Return x's rows in the sorted order, with a copy for each slot. All the tensors are contiguous."""
    return _for_each_token(copy_to_rows_kernel, x.new_empty((ids.numel(), x.shape[1])), ids, order, X=x)


def weighted_sum(y: Tensor, weights: Tensor, ids: Tensor, order: SortedSlots) -> Tensor:
    """Return each token's weighted sum of its rows of y. All the tensors are contiguous."""
    return _for_each_token(weighted_sum_kernel, y.new_empty((len(ids), y.shape[1])), ids, order, Y=y, Weights=weights)


def _for_each_token(kernel: Any, out: Tensor, ids: Tensor, order: SortedSlots, **inputs: Tensor) -> Tensor:
    """Launch a kernel whose programs each handle some columns of one token, and return its output."""
    (tokens, top_k), width, sm = ids.shape, out.shape[1], nvidia.target_capability()
    launcher(kernel, tokens * cdiv(width, _COLS), out.device)(
        **inputs,
        Ids=ids,
        Rows=order.rows,
        Out=out,
        experts=len(order.offsets),
        width=width,
        TOP_K=top_k,
        SM=sm,
        COLS=_COLS,
        **nvidia.pdl_options(sm),
    )
    return out
