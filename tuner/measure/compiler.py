"""A compile worker: fills Triton's cache by calling `launch` on meta tensors, and holds no device memory."""

import os
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
import triton
from triton.runtime.cache import triton_key

from tuner import templates
from tuner.backends.triton_hooks import compile_for, intercepted
from tuner.errors import describe_error
from tuner_db import Outcome
from tuner_kernels.runtime import launch_options
from tuner_kernels.template import Config, Shape


@dataclass(frozen=True)
class Unbuilt:
    """The pool could not tell. The timing child, with real tensors, will."""

    reason: str
    reached_compiler: bool


class Compiler:
    def __init__(self, kernel: str, report: Callable[[str], None]) -> None:
        self._template = templates.load(kernel)
        self._prepared: tuple[Any, Shape] | None = None
        self._inputs: tuple[Any, ...] | Unbuilt = ()
        # Hashing Triton's own files takes a second, which is start-up and not any config's compile.
        triton_key()

    def prepare(self, target: Any, shape: Shape, environment: Mapping[str, str] = {}) -> None:
        os.environ.update(environment)
        if (target, shape) != self._prepared:
            compile_for(target)
            self._prepared = target, shape
            try:
                self._inputs = meta_inputs(self._template.inputs, shape)
            except Exception as error:
                self._inputs = Unbuilt(describe_error(error), reached_compiler=False)

    def build(self, config: Config, shared_limit: int) -> Outcome | Unbuilt:
        if isinstance(self._inputs, Unbuilt):
            return self._inputs
        kernels: list[Any] = []

        def only_compile(kernel: Any, kwargs: dict[str, Any], run: Callable[..., Any]) -> Any:
            kernels.append(None)
            kernels[-1] = run(warmup=True)
            return kernels[-1]

        start = time.perf_counter()
        try:
            with intercepted(only_compile):
                self._template.launch(launch_options.to_triton(dict(config), triton.__version__), *self._inputs)
        except Exception as error:
            return Unbuilt(describe_error(error), reached_compiler=bool(kernels))
        seconds = time.perf_counter() - start
        shared = max((kernel.metadata.shared for kernel in kernels), default=0)
        if message := over_limit(shared, shared_limit):
            return Outcome("invalid", "compile", message, compile_s=seconds, kernel_metadata={"shared": shared})
        return Outcome("ok", "compile", compile_s=seconds)

    def specialisation(self, config: Config) -> tuple[str, ...] | None:
        """Triton's keys for the binaries that a launch would need. Nothing is compiled."""
        if isinstance(self._inputs, Unbuilt):
            return None
        keys = []

        def note(key: Any, **_: Any) -> bool:
            keys.append(str(key))
            return True

        def look_up(kernel: Any, kwargs: dict[str, Any], run: Callable[..., Any]) -> None:
            # The hook is told only of misses.
            kernel.device_caches.clear()
            run(warmup=True)

        try:
            with triton.knobs.runtime.scope(), intercepted(look_up):
                triton.knobs.runtime.jit_cache_hook = note
                self._template.launch(launch_options.to_triton(dict(config), triton.__version__), *self._inputs)
        except Exception:
            return None
        return tuple(keys)

    def apply(self, function: Callable[..., Any], *args: Any) -> Any:
        return function(self._template, *args)


def over_limit(shared: int, limit: int) -> str:
    """Compiling does not check this."""
    return f"out of shared memory: needs {shared} bytes, and the device has {limit}" if shared > limit else ""


def meta_inputs(make: Callable[..., Any], shape: Shape) -> tuple[Any, ...]:
    with _NoRandomFills():
        return as_tuple(make(dict(shape), torch.device("meta")))


class _NoRandomFills(torch.overrides.TorchFunctionMode):
    """Meta tensors hold no values, and "filling" them imports half of torch's compiler, which takes seconds."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in (torch.randn, torch.rand) and str(kwargs.get("device")) == "meta" and "generator" not in kwargs:
            func = torch.empty
        elif func in (torch.Tensor.normal_, torch.Tensor.uniform_) and args[0].is_meta:
            return args[0]
        return func(*args, **kwargs)


def as_tuple(value: Any) -> tuple[Any, ...]:
    return tuple(value) if isinstance(value, tuple | list) else (value,)
