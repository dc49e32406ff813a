"""The attention ops' outputs: the caller's `out=`, the log-sum-exp, and the result when there are no keys."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tuner_kernels.attention import arguments, launch
from tuner_kernels.attention.inputs import ScoreOptions
from tuner_kernels.runtime import autocast, dispatch, plans


def register_with_out(
    name: str, implementation: Callable[..., Any], fake: Callable[..., Any], growing: plans.Growing
) -> None:
    """Register `torch.ops.tuner.<name>`, whose `out` must be None, and `<name>_out`.

    The first mutates nothing, so torch.compile and activation checkpointing may reorder or repeat it.
    """
    dispatch.register_op(name, implementation, fake, growing=growing)
    dispatch.register_op(f"{name}_out", implementation, fake, mutates=("out",), growing=growing)


def writable_out(out: Tensor | None, q: Tensor, dv: int, autocast_dtype: torch.dtype | None) -> Tensor | None:
    """Check `out=`. Return it if a kernel can write to it directly, or None if the result must be copied there."""
    if out is None:
        return None
    dispatch.check_device_and_grad(q=q, out=out)
    sizes, dtype = (*q.shape[:-1], dv), autocast_dtype or q.dtype
    if tuple(out.shape) != sizes:
        raise ValueError(f"out is {list(out.shape)}: it must be {list(sizes)}")
    if out.dtype != dtype:
        raise TypeError(f"out is {out.dtype} and the result is {dtype}: they must match")
    return out if out.dtype == q.dtype and out.is_contiguous() else None


def final_out(result: Tensor, out: Tensor | None, written: Tensor | None, autocast_dtype: torch.dtype | None) -> Tensor:
    """Return an op's output: the caller's `out` if there is one, or else the torch op's result."""
    if out is None:
        return autocast.cast(autocast_dtype, result)[0]
    return out.copy_(result) if written is None else out


def op_output(result: Tensor, out: Tensor | None) -> Tensor:
    """Return a torch op's output, which is empty if it was written to `out`. An op may not return its argument."""
    return result if out is None else result.new_empty(0)


def without_keys(
    q: Tensor,
    dv: int,
    out: Tensor | None,
    lse: Tensor,
    options: ScoreOptions,
    packed: tuple[Tensor, Tensor | None] | None = None,
) -> tuple[Tensor, Tensor]:
    """Return a torch op's output and log-sum-exp when no query sees a key. `packed` is (cu_seqlens_q, seqused_q)."""
    result = q.new_zeros(*q.shape[:-1], dv) if out is None else out.zero_()
    if options.sinks is None or lse.numel() == 0 or (packed and len(packed[0]) == 1):
        return op_output(result, out), lse.fill_(-torch.inf)
    lse.copy_(options.sinks[:, None])
    if packed:
        with dispatch.device_guard(q):
            launch.zero_unused_rows(result, lse, arguments.int32(packed[0]), arguments.int32(packed[1]))
    return op_output(result, out), lse


def new_lse(q: Tensor, wanted: bool, *sizes: int) -> Tensor:
    """Allocate the log-sum-exp. If it is not wanted it is empty, since a torch op always returns the same tensors."""
    return q.new_empty(sizes if wanted else (0,), dtype=torch.float32)
