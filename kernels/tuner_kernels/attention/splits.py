"""Splitting each query tile's keys among several programs."""

from typing import NamedTuple

import torch
from torch import Tensor

from tuner_kernels.backends import ptx
from tuner_kernels.common.operands import cdiv, start
from tuner_kernels.hardware import Hardware
from tuner_kernels.jit.combine import combine_kernel

MOST_SPLITS = 256

_COLUMNS_A_PROGRAM = 64
_FEWEST_KEYS = 64


class Parts(NamedTuple):
    out: Tensor  # [splits, b, sq, h, dv], each part normalised
    lse: Tensor  # [splits, b, h, sq]


def parts_for(q: Tensor, dv: int, splits: int) -> Parts:
    b, sq, h, _ = q.shape
    return Parts(*(q.new_empty((splits, *sizes), dtype=torch.float32) for sizes in ((b, sq, h, dv), (b, h, sq))))


def checked(count: int) -> int:
    if not 1 <= count <= MOST_SPLITS:
        raise ValueError(f"config's SPLITS is {count}: use 1 to {MOST_SPLITS}")
    return count


def combine(parts: Parts, out: Tensor, lse: Tensor | None) -> None:
    splits, b, sq, h, dv = parts.out.shape
    # Few widths, so that few binaries serve every split count.
    width = 16 if splits <= 16 else 64 if splits <= 64 else MOST_SPLITS
    sm = ptx.capability()
    start(combine_kernel, b * sq * h * cdiv(dv, _COLUMNS_A_PROGRAM), out.device)(
        *parts, out, lse, splits, b * sq * h, sq, h, dv, width, _COLUMNS_A_PROGRAM, sm, **ptx.early_start(sm)
    )


def counts(programs: int, keys: int, hardware: Hardware, per_core: int = 1) -> list[int]:
    """Split counts that fill the device a whole number of times, the likeliest first."""
    most = min(max(keys // _FEWEST_KEYS, 1), MOST_SPLITS)
    wanted = [waves * per_core * hardware.cores // programs for waves in (2, 1, 3, 4, 6, 8)] + [1]
    return list(dict.fromkeys(min(max(count, 1), most) for count in wanted))
