"""The host's half of jit/tiles.py: turns tensors into what each load style reads.

This runs on every call of an op, so it makes no tensor views and caches what follows from sizes and strides.
"""

import contextvars
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import triton
from triton.tools.tensor_descriptor import TensorDescriptor

# The tensor's axes that serve as batch, head, row and column. None stands for an axis of one element.
Axes = tuple[int | None, int | None, int, int]

BSHD: Axes = (0, 2, 1, 3)
THD: Axes = (None, 1, 0, 2)

_ALIGNMENT = 16
# Intel's block loads need rows of at least 64 bytes, and wrap silently past 2^24 rows or bytes in a row.
# The compiler may widen a row by up to 64 bytes, to align its start.
_MIN_ROW_BYTES, _MAX_ROW_BYTES, _MAX_ROWS = 64, 2**24 - 64, 2**24
_LAYOUTS_KEPT = 4096


class _Layout(NamedTuple):
    sizes: tuple[int, ...]
    strides: tuple[int, ...]  # of the three outer axes
    aligned: bool
    block_loadable: bool


class Operand:
    """A tensor seen as [batch, head, row, column]. It is copied if its columns are not adjacent."""

    __slots__ = ("layout", "tensor")

    def __init__(self, x: torch.Tensor, axes: Axes) -> None:
        if x.stride(axes[3]) != 1 and x.size(axes[3]) > 1:
            x = x.movedim(axes[3], -1).contiguous().movedim(-1, axes[3])
        self.tensor = x
        self.layout = _layout(x.shape, x.stride(), x.element_size(), axes)

    def pointers(self) -> tuple[torch.Tensor, tuple[int, ...]]:
        return self.tensor, self.layout.strides

    def tiled(self, loads: str, rows: int, cols: int, heads: int = 1) -> tuple[Any, tuple[int, ...]]:
        """The two kernel arguments: a handle, and the strides."""
        if loads != "tma":
            return self.pointers()
        # Validating a descriptor costs more than launching with it, so a checked one is copied.
        descriptor = object.__new__(TensorDescriptor)
        fields = _descriptor_fields(self.layout, self.tensor.dtype, (1, heads, rows, cols))
        vars(descriptor).update(fields, base=self.tensor)
        return descriptor, self.layout.strides


def load_style(wanted: str, *operands: Operand) -> str:
    """`wanted`, or pointers if an operand cannot be described. Intel trusts alignment, so it must be checked here."""
    if wanted != "pointers":
        for operand in operands:
            if not operand.layout.aligned or operand.tensor.data_ptr() % _ALIGNMENT:
                return "pointers"
            if wanted == "descriptors" and not operand.layout.block_loadable:
                return "pointers"
    return wanted


def block_loadable(rows: int, row_bytes: int, pitch_bytes: int) -> bool:
    """Return whether a matrix is within the size limits of Intel's 2D block loads."""
    return rows <= _MAX_ROWS and _MIN_ROW_BYTES <= row_bytes <= pitch_bytes <= _MAX_ROW_BYTES


def head_blocks(d: int, dv: int) -> tuple[int, int]:
    """The tile widths that hold a key and a value. tl.dot takes none under 16.

    Under 64 they are kept equal: ptxas 12.8 miscompiles Hopper products whose operands take turns in one
    shared buffer with different swizzles, and the width sets the swizzle.
    """
    wide, v_wide = (1 << (size - 1).bit_length() for size in (d, dv))
    least = max(16, min(max(wide, v_wide), 64))
    return max(wide, least), max(v_wide, least)


def cdiv(a: int, b: int) -> int:
    return -(-a // b)


def start(kernel: Any, programs: int, device: torch.device, loads: str = "pointers") -> Callable[..., Any]:
    """`kernel[(programs,)]`, with FMA fusion, and the scratch memory that NVIDIA needs to make descriptors."""
    # The softmax relies on the fusion, which is off by default from Triton 3.10 on.
    launch = functools.partial(kernel.run, grid=(programs,), warmup=False, enable_fp_fusion=True)
    if loads != "descriptors":
        return launch
    # A context of its own leaves the caller's allocator in place.
    context = contextvars.copy_context()
    context.run(triton.set_allocator, lambda size, _align, _stream: torch.empty(size, dtype=torch.int8, device=device))
    return lambda *args, **kwargs: context.run(launch, *args, **kwargs)


@functools.lru_cache(_LAYOUTS_KEPT)
def _layout(shape: tuple[int, ...], stride: tuple[int, ...], itemsize: int, axes: Axes) -> _Layout:
    sizes = tuple(1 if axis is None else shape[axis] for axis in axes)
    # An axis of one element is never stepped along, so it gets a stride that is aligned and shares a binary.
    unused = cdiv(sizes[3], _ALIGNMENT) * _ALIGNMENT
    strides = tuple(unused if axis is None or shape[axis] == 1 else stride[axis] for axis in axes[:3])
    aligned = 0 not in (*sizes, *strides) and all(span * itemsize % _ALIGNMENT == 0 for span in (*strides, sizes[3]))
    return _Layout(sizes, strides, aligned, block_loadable(sizes[2], sizes[3] * itemsize, strides[2] * itemsize))


@functools.lru_cache(_LAYOUTS_KEPT)
def _descriptor_fields(layout: _Layout, dtype: torch.dtype, block: tuple[int, ...]) -> dict[str, Any]:
    base = torch.empty(0, dtype=dtype, device="meta")
    return vars(TensorDescriptor(base, list(layout.sizes), [*layout.strides, 1], list(block)))
