"""Appending to a KV cache, and rotary embedding."""

from typing import NamedTuple

import torch
from torch import Tensor

from tuner_kernels.common import operands
from tuner_kernels.common.operands import BSHD, Operand, cdiv, head_blocks
from tuner_kernels.jit.append import append_kernel, rotate_kernel

_TOKENS_A_PROGRAM = 16


class Start(NamedTuple):
    """Each sequence's first position: its entry in `table`, if there is one, plus `offset`."""

    table: Tensor | None
    offset: int = 0


class Rotary(NamedTuple):
    cos: Tensor  # [positions, rotated channels / 2], contiguous
    sin: Tensor
    interleaved: bool


class Cache(NamedTuple):
    """k and v are [rows, slots, hkv, d], or with `pages` [pages, slots, hkv, d]."""

    k: Tensor
    v: Tensor
    pages: Tensor | None = None  # [rows, most pages]
    rows: Tensor | None = None  # each sequence's row; by default its own index

    @property
    def page(self) -> int:
        return 0 if self.pages is None else self.k.shape[1]

    @property
    def capacity(self) -> int:
        return self.k.shape[1] * (1 if self.pages is None else self.pages.shape[1])

    @property
    def page_arguments(self) -> tuple[Tensor | None, int]:
        return self.pages, 0 if self.pages is None else self.pages.stride(0)


def append(
    cache: Cache, k: Tensor, v: Tensor, start: Start, ends: Tensor | None, rotary: Rotary | None, angle_start: Start
) -> None:
    """Writes k and v [b, s, hkv, d] from `start` on. Tokens outside the cache, or from `ends` on, are dropped."""
    (b, tokens, heads, d), dv = k.shape, v.shape[-1]
    cos, sin, interleaved = rotary or (None, None, False)
    angles, pairs = (0, 0) if cos is None else cos.shape
    operands.start(append_kernel, b * heads * cdiv(tokens, _TOKENS_A_PROGRAM), k.device)(
        *(each for x in (k, v, cache.k, cache.v) for each in Operand(x, BSHD).pointers()),
        *start, ends, cache.rows, *cache.page_arguments, cache.capacity, cos, sin, *angle_start, angles, tokens, heads,
        d, dv, *head_blocks(d, dv), cache.page, 2 * pairs, interleaved, _TOKENS_A_PROGRAM,
    )  # fmt: skip


def rotated(x: Tensor, rotary: Rotary, start: Start, step: int) -> Tensor:
    """x [b, s, h, d] with token t turned to position start + step * t."""
    (b, tokens, heads, d), (angles, pairs) = x.shape, rotary.cos.shape
    out = torch.empty(x.shape, dtype=x.dtype, device=x.device)
    operands.start(rotate_kernel, b * heads * cdiv(tokens, _TOKENS_A_PROGRAM), x.device)(
        *Operand(x, BSHD).pointers(), *Operand(out, BSHD).pointers(), rotary.cos, rotary.sin, *start, angles, step,
        tokens, heads, d, head_blocks(d, d)[0], 2 * pairs, rotary.interleaved, _TOKENS_A_PROGRAM,
    )  # fmt: skip
    return out
