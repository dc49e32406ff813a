"""The host's half of jit/tiles.py: turns tensors into what each load style reads."""

import contextvars
from collections.abc import Callable
from typing import Any

import torch
import triton
from triton.tools.tensor_descriptor import TensorDescriptor

_ALIGNMENT = 16


def unit_stride(x: torch.Tensor) -> torch.Tensor:
    return x if x.stride(-1) == 1 or x.shape[-1] == 1 else x.contiguous()


def load_style(wanted: str, *tensors: torch.Tensor) -> str:
    """`wanted`, or pointers if a tensor cannot be described. Intel trusts alignment, so it must be checked here."""
    return wanted if wanted == "pointers" or all(map(_describable, tensors)) else "pointers"


def operand(x: torch.Tensor, loads: str, rows: int, cols: int) -> tuple[Any, tuple[int, ...]]:
    """A [batch, head, row, column] tensor as a kernel takes it: a handle, and the three outer strides."""
    strides = _strides(x)
    if loads == "tma":
        return TensorDescriptor(x, list(x.shape), [*strides, 1], [1, 1, rows, cols]), strides
    return x, strides


def block(size: int) -> int:
    """The tile width that holds `size` columns; tl.dot takes none under 16."""
    return max(16, 1 << (size - 1).bit_length())


def cdiv(a: int, b: int) -> int:
    return -(-a // b)


def start(kernel: Any, programs: int, device: torch.device, loads: str) -> Callable[..., Any]:
    """`kernel[(programs,)]`, with the scratch memory that NVIDIA needs to make descriptors in a kernel."""
    launch = kernel[(programs,)]
    if loads != "descriptors":
        return launch
    # A context of its own leaves the caller's allocator in place.
    context = contextvars.copy_context()
    context.run(triton.set_allocator, lambda size, _align, _stream: torch.empty(size, dtype=torch.int8, device=device))
    return lambda *args, **kwargs: context.run(launch, *args, **kwargs)


def _strides(x: torch.Tensor) -> tuple[int, ...]:
    # An axis of one element is never stepped along, so it gets a stride that is aligned and shares a binary.
    return tuple(stride if size > 1 else _ALIGNMENT for size, stride in zip(x.shape[:3], x.stride(), strict=False))


def _describable(x: torch.Tensor) -> bool:
    spans = (*_strides(x), x.shape[-1])
    return (
        x.numel() > 0
        and x.data_ptr() % _ALIGNMENT == 0
        and all(span > 0 and span * x.element_size() % _ALIGNMENT == 0 for span in spans)
    )
