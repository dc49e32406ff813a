"""Caches NVIDIA's encoded TMA descriptors for plans. Triton's launcher encodes each one anew at every launch."""

import copy
import functools
import inspect
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from tuner_kernels.common.operands import descriptor, ensure_cuda_context

# A model needs a few for each layer, since torch's allocator gives its activations the same addresses at every step.
_MAX_CACHED = 8192

Encoder = Callable[[int, tuple[int, ...], tuple[int, ...]], list[Any]]


def without_encoding(launcher: Any) -> Any:
    """Return a copy of a `CudaLauncher` that takes each descriptor as the arguments that `encoded` gives."""
    bare = copy.copy(launcher)
    bare.launch = inspect.getclosurevars(launcher.launch).nonlocals["launcher"]
    return bare


def encoder(fields: dict[str, Any], metadata: dict[str, Any]) -> Encoder:
    """Return Triton's encoding for one descriptor argument of a kernel, given its entry in `tensordesc_meta`."""
    from triton.backends.nvidia.driver import make_tensordesc_arg

    # Later versions have a third parameter, which they do not use.
    unused = [None] * (make_tensordesc_arg.__code__.co_argcount - 2)

    def encode(address: int, shape: tuple[int, ...], strides: tuple[int, ...]) -> list[Any]:
        ensure_cuda_context()
        made = descriptor(fields, SimpleNamespace(data_ptr=lambda: address))
        made.shape, made.strides = [*shape], [*strides]
        return make_tensordesc_arg(made, metadata, *unused)

    return encode


@functools.lru_cache(_MAX_CACHED)
def encoded(encode: Encoder, address: int, shape: tuple[int, ...], strides: tuple[int, ...]) -> list[Any]:
    """Return a descriptor's launch arguments. They depend on a tensor's address and layout, and not on its contents."""
    return encode(address, shape, strides)
