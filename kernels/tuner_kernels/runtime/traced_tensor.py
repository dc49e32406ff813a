"""`TracedTensor`, which stands for a tensor while an op is traced. It has a layout and no memory."""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from tuner_kernels.runtime.symbols import NotTraceableError, Symbol, has_symbols

if TYPE_CHECKING:
    from tuner_kernels.runtime.tracing import Trace

# Maps each op in `torch.ops.tuner` to its Python implementation.
IMPLEMENTATIONS: dict[Any, Callable[..., Any]] = {}

# The methods that give a view or a copy, and whose result's layout is the same on the meta device.
_LAYOUT_METHODS = {
    "contiguous",
    "diff",
    "flatten",
    "movedim",
    "reshape",
    "split",
    "to",
    "transpose",
    "unflatten",
    "view",
}
_NO_DATA = torch.empty(0, device="meta")


@dataclass(eq=False)
class Buffer:
    """A variable of the plan that holds a tensor: an argument, a new allocation or a copy."""

    name: str
    sizes: tuple[Any, ...]
    strides: tuple[Any, ...]
    dtype: torch.dtype
    device: torch.device
    misalignment: int = 0  # of its address, from a multiple of 16 bytes
    used: bool = False
    layout_used: bool = False  # whether the plan needs more of it than its address


class TracedTensor(Tensor):
    """A view of a `Buffer`. Any torch function that it does not know raises NotTraceableError."""

    owner: "Trace"
    buffer: Buffer
    sizes: tuple[Any, ...]
    strides: tuple[Any, ...]
    offset: int  # in elements, from the buffer's first

    requires_grad = is_meta = False
    ndim: Any = property(lambda self: len(self.sizes))
    shape: Any = property(lambda self: self.sizes)
    dtype: Any = property(lambda self: self.buffer.dtype)
    device: Any = property(lambda self: self.buffer.device)

    @classmethod
    def of(cls, owner: "Trace", buffer: Buffer, view: Tensor | None = None, offset: int = 0) -> "TracedTensor":
        """Return the whole buffer, or a view of it with the layout of a meta tensor."""
        x: Any = Tensor._make_subclass(cls, _NO_DATA)
        sizes, x.strides = (buffer.sizes, buffer.strides) if view is None else (view.shape, view.stride())
        x.owner, x.buffer, x.offset, x.sizes = owner, buffer, offset, sizes if has_symbols(sizes) else torch.Size(sizes)
        return x

    def size(self, dim: int | None = None) -> Any:
        """Return the sizes, or one of them."""
        return self.sizes if dim is None else self.sizes[dim]

    def stride(self, dim: int | None = None) -> Any:
        """Return the strides, or one of them."""
        return self.strides if dim is None else self.strides[dim]

    def dim(self) -> int:
        """Return the rank."""
        return len(self.sizes)

    def numel(self) -> Any:
        """Return the number of elements."""
        return math.prod(self.sizes)

    def __len__(self) -> int:
        return self.sizes[0]

    def element_size(self) -> int:
        """Return the bytes in an element."""
        return self.dtype.itemsize

    def is_contiguous(self) -> bool:  # type: ignore[override]
        """Return whether the layout is contiguous."""
        return torch.empty_strided(self.sizes, self.strides, device="meta").is_contiguous()

    def is_floating_point(self) -> bool:
        """Return whether the dtype is a floating-point one."""
        return self.dtype.is_floating_point

    def data_ptr(self) -> int:
        """Return a number with the same alignment, up to 16 bytes, as the real address."""
        return self.buffer.misalignment + self.offset * self.dtype.itemsize

    def new_empty(self, *sizes: Any, dtype: torch.dtype | None = None) -> Tensor:  # type: ignore[override]
        """Record an allocation."""
        layout = torch.empty(*sizes, device="meta")
        return self.owner.allocate(layout.shape, layout.stride(), dtype or self.dtype, self.device)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if func in IMPLEMENTATIONS and not kwargs:
            return IMPLEMENTATIONS[func](*map(_as_declared, func.default._schema.arguments, args))
        if name in _LAYOUT_METHODS and isinstance(args[0], cls):
            return args[0]._view_or_copy(name, args[1:], kwargs or {})
        raise NotTraceableError(f"{name} cannot be traced")

    def _view_or_copy(self, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if method == "to" and args == (self.dtype,) and not kwargs:
            return self
        source = torch.empty_strided(self.sizes, self.strides, dtype=self.dtype, device="meta")

        def view(x: Tensor) -> Tensor:
            return self.of(self.owner, self.buffer, x, self.offset + int(x.storage_offset()))

        result = getattr(source, method)(*args, **kwargs)
        if isinstance(result, tuple):
            return tuple(map(view, result))
        if result.untyped_storage() is source.untyped_storage():
            return view(result)
        if kwargs:
            raise NotTraceableError(f"{method} cannot be traced with these options")
        return self.owner.copy(self, method, args, result)


def _as_declared(parameter: Any, value: Any) -> Any:
    """Convert an op's argument as torch's dispatcher would."""
    kind = parameter.type.kind()
    if kind == "IntType":
        return value if isinstance(value, (Symbol, torch.dtype)) else operator.index(value)
    if kind in ("FloatType", "BoolType"):
        if not isinstance(value, (int, float)):
            raise NotTraceableError(f"{parameter.name} is not a number")
        return float(value) if kind == "FloatType" else bool(value)
    return value
