"""Host code for launching kernels: turns tensors into the arguments that tiles.py reads in each load style.

This runs on every call that has no plan, so it makes no tensor views, and caches what follows from sizes and strides.
"""

import contextvars
import functools
import threading
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

import torch
import triton
from triton.tools.tensor_descriptor import TensorDescriptor

# Which axes of a tensor are its batch, head, row and column. None stands for an axis of one element.
Axes = tuple[int | None, int | None, int, int]

BSHD: Axes = (0, 2, 1, 3)  # [batch, sequence, head, head size]
THD: Axes = (None, 1, 0, 2)  # [token, head, head size]

_thread = threading.local()

_ALIGNMENT = 16
# Intel's block loads need rows of at least 64 bytes, and wrap silently past 2^24 rows or bytes in a row.
# The compiler may widen a row by up to 64 bytes, to align its start.
_MIN_ROW_BYTES, _MAX_ROW_BYTES, _MAX_ROWS = 64, 2**24 - 64, 2**24
_MAX_CACHED_LAYOUTS = 4096

# While it is set, it is called in place of each launch, with the arguments of `launcher` and then the kernel's.
# Sizes and strides may then be symbols, which cannot be cached.
recorder: contextvars.ContextVar[Callable[..., None] | None] = contextvars.ContextVar("recorder", default=None)


class _Layout(NamedTuple):
    """An operand's sizes and strides as [batch, head, row, column], and which descriptors they allow."""

    sizes: tuple[int, ...]
    strides: tuple[int, ...]  # of the three outer axes
    aligned: bool
    block_loadable: bool


class Operand:
    """A tensor seen as [batch, head, row, column]. It is copied if its columns are not contiguous.

    A kernel takes it as two arguments: `tensor` or `argument(...)`, and `strides`.
    """

    __slots__ = ("layout", "strides", "tensor")

    def __init__(self, x: torch.Tensor, axes: Axes) -> None:
        if x.stride(axes[3]) != 1 and x.size(axes[3]) > 1:
            x = x.movedim(axes[3], -1).contiguous().movedim(-1, axes[3])
        self.tensor = x
        layout_of = _layout.__wrapped__ if recorder.get() else _layout
        self.layout = layout_of(x.shape, x.stride(), x.element_size(), axes)
        self.strides = self.layout.strides

    def argument(self, loads: str, rows: int, cols: int, heads: int = 1) -> Any:
        """Return a TMA descriptor for tiles of this size if the load style is "tma", or else the tensor."""
        if loads != "tma":
            return self.tensor
        fields_of = _descriptor_fields.__wrapped__ if recorder.get() else _descriptor_fields
        return descriptor(fields_of(self.layout, self.tensor.dtype, (1, heads, rows, cols)), self.tensor)


def descriptor(fields: dict[str, Any], base: Any, kind: type = TensorDescriptor) -> Any:
    """Return a descriptor with fields that were validated before. Validating takes longer than launching."""
    made: Any = object.__new__(kind)
    made.__dict__ = {**fields, "base": base}
    return made


def load_style(wanted: str, *operands: Operand) -> str:
    """Return the wanted load style, or "pointers" if an operand is not aligned or sized for descriptors.

    Intel's compiler assumes that a descriptor is aligned, so this is the only check.
    """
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


def cdiv(a: int, b: int) -> int:
    """Divide, rounding up. `triton.cdiv` does the same, but takes longer to call."""
    return -(-a // b)


def launcher(kernel: Any, programs: int, device: torch.device, loads: str = "pointers") -> Callable[..., Any]:
    """Return `kernel[(programs,)]`, with FMA fusion on, and with the scratch memory that NVIDIA's descriptors need."""
    hash_helpers_first(kernel)
    # The softmax relies on FMA fusion, which is off by default from Triton 3.10 on.
    if record := recorder.get():
        return functools.partial(record, kernel, programs, device, loads, enable_fp_fusion=True)
    if loads == "tma":
        ensure_cuda_context()
    launch = functools.partial(kernel.run, grid=(programs,), warmup=False, enable_fp_fusion=True)
    return with_scratch(launch, device) if loads == "descriptors" else launch


def hash_helpers_first(kernel: Any, callers: tuple[int, ...] = ()) -> None:
    """Give a kernel the same key in Triton's cache in every process, whichever kernels ran there before.

    Triton 3.6 counts a helper's constexpr globals only if it has hashed that helper already. Later versions always do.
    """
    if isinstance(kernel, triton.JITFunction) and kernel.hash is None and id(kernel) not in callers:
        names, own = kernel.fn.__code__.co_names, kernel.fn.__globals__
        for scope in (own, *(vars(each) for each in map(own.get, names) if isinstance(each, ModuleType))):
            for name in names:
                hash_helpers_first(scope.get(name), (*callers, id(kernel)))
        try:
            _ = kernel.cache_key
        except RuntimeError:
            # Triton left a placeholder. Without it, the launch that needs this key reports the error.
            kernel.hash = None


def ensure_cuda_context() -> None:
    """Give this thread a CUDA context, which encoding a TMA descriptor needs.

    Autograd's thread may have none yet, and Triton sets one only after it has encoded a launch's descriptors.
    """
    # Setting the device takes longer than encoding, and a growing cache's descriptors are encoded at every step.
    if not hasattr(_thread, "has_cuda_context") and torch.cuda.is_initialized():
        torch.cuda.set_device(torch.cuda.current_device())
        _thread.has_cuda_context = True


def with_scratch(launch: Callable[..., Any], device: torch.device) -> Callable[..., Any]:
    """Return a function for one call of `launch`, in which Triton can allocate scratch memory on the device."""
    # Setting the allocator in a copy of the context leaves the caller's allocator in place.
    context = contextvars.copy_context()
    context.run(triton.set_allocator, lambda size, _align, _stream: torch.empty(size, dtype=torch.int8, device=device))
    return functools.partial(context.run, launch)


@functools.lru_cache(_MAX_CACHED_LAYOUTS)
def _layout(shape: tuple[int, ...], stride: tuple[int, ...], itemsize: int, axes: Axes) -> _Layout:
    sizes = tuple(1 if axis is None else shape[axis] for axis in axes)
    # The stride of an axis of one element is never used. An aligned value avoids another specialisation.
    unused = cdiv(sizes[3], _ALIGNMENT) * _ALIGNMENT
    strides = tuple(unused if axis is None or shape[axis] == 1 else stride[axis] for axis in axes[:3])
    aligned = 0 not in (*sizes, *strides) and all(span * itemsize % _ALIGNMENT == 0 for span in (*strides, sizes[3]))
    return _Layout(sizes, strides, aligned, block_loadable(sizes[2], sizes[3] * itemsize, strides[2] * itemsize))


@functools.lru_cache(_MAX_CACHED_LAYOUTS)
def _descriptor_fields(layout: _Layout, dtype: torch.dtype, block: tuple[int, ...]) -> dict[str, Any]:
    base = torch.empty(0, dtype=dtype, device="meta")
    return vars(TensorDescriptor(base, list(layout.sizes), [*layout.strides, 1], list(block)))
