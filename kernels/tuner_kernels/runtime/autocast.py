"""Casts the ops' inputs under `torch.autocast`, as torch does for `F.linear` and scaled dot-product attention."""

from typing import Any

import torch
from torch import Tensor

from tuner_kernels.common.dtypes import NAMES


def dtype_for(x: Any) -> torch.dtype | None:
    """Return the dtype that autocast computes in on x's device, or None if it is off there or leaves x as it is."""
    if not (isinstance(x, Tensor) and x.dtype in NAMES) or x.is_meta or not torch.is_autocast_enabled(x.device.type):
        return None
    return torch.get_autocast_dtype(x.device.type)


def cast(dtype: torch.dtype | None, *values: Any) -> tuple[Any, ...]:
    """Cast the bf16, fp16 and fp32 tensors among the values to a dtype. With None, return the values as they are."""
    if dtype is None:
        return values
    return tuple(x.to(dtype) if isinstance(x, Tensor) and x.dtype in NAMES else x for x in values)


def cast_like_cache(dtype: torch.dtype | None, cache: Any, *values: Any) -> tuple[Any, ...]:
    """Under autocast, cast the values to a KV cache's dtype. The cache is written in place, so it keeps its own.

    Beside an fp8 cache, they get autocast's dtype.
    """
    return cast(cache.dtype if dtype and dtype_for(cache) else dtype, *values)
