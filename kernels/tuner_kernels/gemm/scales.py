"""Host code for a GEMM's scales: the shapes that they may have, their kernel arguments, and what they mean in torch.

Scales by tensor or by row apply in the epilogue. Block scales apply in the main loop: A has one for each 1 x 128
elements, as [..., m, k / 128], and B one for each 128 x 128, as [..., k / 128, n / 128]. Both round up.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tuner_kernels.common.dtypes import ALL_NAMES
from tuner_kernels.common.operands import cdiv
from tuner_kernels.gemm.main_loop import SCALE_BLOCK
from tuner_kernels.template import Config

BLOCK: int = SCALE_BLOCK.value
KINDS = ("none", "tensor", "row", "block")


def blocks(size: int) -> int:
    """Return how many block scales cover a length."""
    return cdiv(size, BLOCK)


class ScaleArgument(NamedTuple):
    """An op's scale argument, with the shapes that it may have besides one value."""

    name: str
    scale: Tensor | None
    each: str  # what has a scale in the first of the `plain` shapes, such as "row of a"
    plain: Sequence[tuple[int, ...]]
    by_block: Sequence[tuple[int, ...]]

    def is_plain(self) -> bool:
        """Return whether it is absent, or can apply in the epilogue."""
        return self.scale is None or self.scale.numel() == 1 or any(self.scale.shape == each for each in self.plain)

    def is_by_block(self) -> bool:
        """Return whether it has the shape of block scales. With only one block along K, it can be plain too."""
        return self.scale is not None and any(self.scale.shape == each for each in self.by_block)


def are_by_block(given: Sequence[ScaleArgument]) -> bool:
    """Return whether scales that have passed `check` are block scales."""
    return not all(each.is_plain() for each in given)


def check(given: Sequence[ScaleArgument], operands: torch.dtype) -> None:
    """Raise unless the scales are fp32, and are all plain or all block scales for fp8 operands."""
    for each in given:
        if each.scale is not None and each.scale.dtype != torch.float32:
            raise TypeError(f"{each.name} is {each.scale.dtype}: use float32")
        if each.scale is not None and not (each.is_plain() or each.is_by_block()):
            raise ValueError(
                f"{each.name} is {list(each.scale.shape)}: give one value, or one for each {each.each}, as "
                f"{list(each.plain[0])}, or for fp8 one for each block of {BLOCK}, as {list(each.by_block[0])}"
            )
    if first := next((each for each in given if not each.is_plain()), None):
        if ALL_NAMES[operands] != "fp8":
            raise ValueError(
                f"{first.name} has block scales, which are for fp8 and not {operands}: give one value, or one for each "
                f"{first.each}, as {list(first.plain[0])}"
            )
        if other := next((each for each in given if not each.is_by_block()), None):
            raise ValueError(f"{first.name} has block scales, so {other.name} must too, as {list(other.by_block[0])}")


def epilogue_arguments(scale_a: Tensor | None, scale_b: Tensor | None) -> dict[str, Any]:
    """Return the kernel arguments for scales that broadcast to [..., m, 1] and [..., 1, n]."""
    return {
        "ScaleA": scale_a,
        "sa_strides": _strides(scale_a, -3, -2),
        "ScaleB": scale_b,
        "sb_strides": _strides(scale_b, -3, -1),
    }


def scale_columns(n: int, block_n: int) -> int:
    """Return how many of B's block scales a tile loads in a step: one, or one for each column if it may span blocks."""
    return block_n if block_n > BLOCK or n % block_n else 1


def arguments(scale_a: Tensor | None, scale_b: Tensor | None, by_block: bool, n: int, config: Config) -> dict[str, Any]:
    """Return all the scale arguments of a kernel with a main loop, whose output is n wide."""
    block_a, block_b = (scale_a, scale_b) if by_block else (None, None)
    return {
        **(epilogue_arguments(None, None) if by_block else epilogue_arguments(scale_a, scale_b)),
        "BlockA": block_a,
        "ba_strides": _strides(block_a, -3, -2, -1),
        "BlockB": block_b,
        "bb_strides": _strides(block_b, -3, -1, -2),
        "SCALE_COLS": scale_columns(n, config["BLOCK_N"]) if by_block else 1,
        "SCALE_STAGES": config.get("num_stages") if by_block else None,
    }


def apply_blocks(x: Tensor, scale: Tensor, rows_per_scale: int) -> Tensor:
    """Multiply a matrix by its block scales, at their precision."""
    scale = scale.repeat_interleave(rows_per_scale, -2).repeat_interleave(BLOCK, -1)
    return x.to(scale.dtype) * scale[..., : x.shape[-2], : x.shape[-1]]


def _strides(x: Tensor | None, *axes: int) -> tuple[int, ...] | None:
    """Return a scale's strides along some axes. An axis that it lacks or broadcasts has stride 0."""
    if x is None:
        return None
    return tuple(x.stride(axis) if x.dim() >= -axis and x.size(axis) > 1 else 0 for axis in axes)
