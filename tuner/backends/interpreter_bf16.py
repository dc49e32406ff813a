"""Makes Triton's interpreter compute bf16 as a GPU does.

numpy has no bf16, so the interpreter stores it as uint16, and then adds, multiplies and compares those integers. It
also truncates where a GPU rounds. A correct bf16 kernel would fail the check. Here each operation runs in fp32 instead.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle


@functools.cache
def patch() -> None:
    """Replace the interpreter's operations in this process. Calling it again does nothing."""
    builder = InterpreterBuilder
    for name in ("binary_op", "ternary_op", "unary_op", "create_fma"):
        setattr(builder, name, _in_fp32(getattr(builder, name)))
    dot, cast, atomic = builder.create_dot, builder.cast_impl, builder.create_atomic_rmw
    reduce = interpreter.ReduceScanOpInterface.apply

    def create_dot(self: Any, a: Any, b: Any, acc: Any, *options: Any) -> Any:
        result = dot(self, *map(_widen, (a, b, acc)), *options)
        return _round(result) if _is_bf16(acc) else result

    def cast_impl(self: Any, source: Any, dtype: Any) -> Any:
        if dtype.scalar == tl.bfloat16:
            return _round(cast(self, _widen(source), tl.float32))
        return cast(self, _widen(source), dtype)

    def create_atomic_rmw(self: Any, op: Any, pointers: Any, values: Any, mask: Any, *options: Any) -> Any:
        if not (_is_bf16(values) and op.name == "FADD"):
            return atomic(self, op, pointers, values, mask, *options)
        old = np.zeros_like(values.data)
        # One element at a time, since several may have the same address.
        for index in map(tuple, np.argwhere(np.broadcast_to(mask.data, old.shape))):
            address, one = np.array([pointers.data[index]]), np.ones(1, dtype=bool)
            held = interpreter._interpreter.load(address, one, np.zeros(1, np.uint16), np.dtype(np.uint16))
            total = self.create_fadd(*(TensorHandle(x, tl.bfloat16) for x in (held, np.array([values.data[index]]))))
            interpreter._interpreter.store(address, total.data, one)
            old[index] = held[0]
        return TensorHandle(old, tl.bfloat16)

    def apply(self: Any, tensors: Any) -> Any:
        if not (isinstance(tensors, tuple) and any(_is_bf16(x.handle) for x in tensors)):
            return reduce(self, tensors)
        results = reduce(self, tuple(_retyped(x, _widen(x.handle)) for x in tensors))
        pairs = zip(tensors, results, strict=True)
        return tuple(_retyped(y, _round(y.handle)) if _is_bf16(x.handle) else y for x, y in pairs)

    builder.create_dot, builder.cast_impl, builder.create_atomic_rmw = create_dot, cast_impl, create_atomic_rmw
    builder.get_bf16 = lambda self, value: _round(self.get_fp32(value))
    interpreter.ReduceScanOpInterface.apply = apply


def _in_fp32(operation: Callable[..., Any]) -> Callable[..., Any]:
    def run(self: Any, *operands: Any) -> Any:
        # A comparison's result keeps its operands' type, but holds bools.
        if not any(map(_is_bf16, operands)):
            return operation(self, *operands)
        result = operation(self, *map(_widen, operands))
        return result if result.data.dtype == np.bool_ else _round(result)

    return run


def _is_bf16(x: Any) -> bool:
    return type(x) is TensorHandle and x.data.dtype == np.uint16 and x.dtype.scalar.name == "bf16"


def _widen(x: Any) -> Any:
    return TensorHandle((x.data.astype(np.uint32) << 16).view(np.float32), tl.float32) if _is_bf16(x) else x


def _round(x: Any) -> Any:
    """Round to the nearest bf16, with ties to even."""
    values = np.ascontiguousarray(x.data, dtype=np.float32)
    bits = values.view(np.uint32)
    rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
    return TensorHandle(np.where(np.isnan(values), 0x7FC0, rounded).astype(np.uint16), tl.bfloat16)


def _retyped(tensor: Any, handle: Any) -> Any:
    return tl.tensor(handle, tensor.type.with_element_ty(handle.dtype) if tensor.type.is_block() else handle.dtype)
