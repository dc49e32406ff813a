"""Turns a `ScoreOptions` into the arguments that the attention kernels take."""

from typing import Any

import torch
from torch import Tensor

from tuner_kernels.attention.inputs import ScoreOptions


def score_arguments(options: ScoreOptions, sq: int, sk: int) -> dict[str, Any]:
    """Return the kernel arguments for scaling and masking. The window is clamped so that it cannot overflow."""
    return {
        "left": min(options.left, sk) if options.left >= 0 else None,
        "right": min(options.right, sq) if options.right >= 0 else sq,
        "chunk": min(options.chunk, sk) or None,
        "scale": options.scale,
        "softcap": options.softcap or None,
    }


def per_head_arguments(options: ScoreOptions) -> dict[str, Any]:
    """Return the kernel arguments for sinks, ALiBi and descales. Those that are None compile to nothing."""
    return {
        "Sinks": None if options.sinks is None else options.sinks.contiguous(),
        "Slopes": options.slopes,
        "slope_strides": None if options.slopes is None else broadcast_strides(options.slopes),
        "QDescale": options.q_descale,
        "KDescale": options.k_descale,
        "VDescale": options.v_descale,
        "descale_strides": descale_strides(options.q_descale, options.k_descale, options.v_descale),
    }


def descale_strides(*descales: Tensor | None) -> tuple[tuple[int, ...], ...] | None:
    """Return the strides of the descales of q, k and v, or None if there is no descale."""
    if all(x is None for x in descales):
        return None
    return tuple((0, 0) if x is None else broadcast_strides(x) for x in descales)


def broadcast_strides(x: Tensor) -> tuple[int, ...]:
    """Return the strides of x when it is broadcast to [batch, heads]."""
    return (0,) * (2 - x.dim()) + tuple(0 if size == 1 else x.stride(axis) for axis, size in enumerate(x.shape))


def make_scale_positive(q: Tensor, options: ScoreOptions) -> tuple[Tensor, ScoreOptions]:
    """Return an equivalent q and a positive scale, which the kernels need: they take a row's maximum before scaling."""
    if options.scale > 0:
        return q, options
    if options.scale < 0:
        return -q, options._replace(scale=-options.scale)
    return torch.zeros_like(q), options._replace(scale=1.0)
