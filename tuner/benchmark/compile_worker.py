"""The compile worker: fills Triton's cache by calling a template's `launch` on meta tensors. It opens no device."""

import importlib
import os
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Concatenate, ParamSpec, TypeVar

import torch
import triton
from triton.runtime.cache import triton_key

from tuner import templates
from tuner.backends.triton_hooks import build_launcher, compile_for, intercepted
from tuner.errors import describe_error
from tuner.templates import TemplateSpec
from tuner_db import Outcome
from tuner_kernels.common.meta import SkipRandomFills
from tuner_kernels.runtime import launch_options
from tuner_kernels.template import Config, Shape, Template

P = ParamSpec("P")
T = TypeVar("T")


@dataclass(frozen=True)
class NotCompiled:
    """A compile that raised. The cause may be the meta tensors, so the benchmark worker tries again with real ones."""

    reason: str
    reached_compiler: bool


class CompileWorker:
    """Compiles a template's configs. Call `prepare` for a shape, and then `compile` for each config."""

    def __init__(self, kernel: TemplateSpec | None) -> None:
        self._templates: dict[str, Template] = {}
        self._prepared: tuple[Template, Any, Shape] | None = None
        if kernel is not None:
            self.load(kernel)
        self._inputs: tuple[Any, ...] | NotCompiled = ()
        preload()

    def load(self, kernel: TemplateSpec) -> None:
        """Make this the template that later calls are about."""
        if str(kernel) not in self._templates:
            self._templates[str(kernel)] = templates.load(kernel)
        self._template = self._templates[str(kernel)]

    def prepare(self, target: Any, shape: Shape, environment: Mapping[str, str] = {}) -> None:
        """Set Triton's compile target and environment, and make the shape's inputs as meta tensors."""
        os.environ.update(environment)
        if (self._template, target, shape) != self._prepared:
            compile_for(target)
            self._prepared = self._template, target, shape
            try:
                self._inputs = meta_inputs(self._template.inputs, shape)
            except Exception as error:
                self._inputs = NotCompiled(describe_error(error), reached_compiler=False)

    def compile(self, config: Config, shared_limit: int) -> Outcome | NotCompiled:
        """Compile every kernel that `launch` starts with this config, and check that each fits shared memory."""
        if isinstance(self._inputs, NotCompiled):
            return self._inputs
        kernels: list[Any] = []

        def compile_only(kernel: Any, kwargs: dict[str, Any], run: Callable[..., Any]) -> Any:
            # Appended first, so that a compile which raises is counted.
            kernels.append(None)
            kernels[-1] = run(warmup=True)
            return kernels[-1]

        start = time.perf_counter()
        try:
            with intercepted(compile_only):
                self._template.launch(launch_options.to_triton(dict(config), triton.__version__), *self._inputs)
        except Exception as error:
            return NotCompiled(describe_error(error), reached_compiler=bool(kernels))
        seconds = time.perf_counter() - start
        shared = max((kernel.metadata.shared for kernel in kernels), default=0)
        if message := shared_memory_error(shared, shared_limit):
            return Outcome("invalid", "compile", message, compile_s=seconds, kernel_metadata={"shared": shared})
        for kernel in kernels:
            build_launcher(kernel)
        return Outcome("ok", "compile", compile_s=time.perf_counter() - start)

    def cache_keys(self, config: Config) -> tuple[str, ...] | None:
        """Return Triton's cache keys for the binaries that a launch would need, without compiling them."""
        if isinstance(self._inputs, NotCompiled):
            return None
        keys = []

        def record_and_skip(key: Any, **_: Any) -> bool:
            keys.append(str(key))
            return True

        def look_up(kernel: Any, kwargs: dict[str, Any], run: Callable[..., Any]) -> None:
            # Triton calls the hook only on a miss.
            kernel.device_caches.clear()
            run(warmup=True)

        try:
            with triton.knobs.runtime.scope(), intercepted(look_up):
                triton.knobs.runtime.jit_cache_hook = record_and_skip
                self._template.launch(launch_options.to_triton(dict(config), triton.__version__), *self._inputs)
        except Exception:
            return None
        return tuple(keys)

    def apply(self, function: Callable[Concatenate[Template, P], T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Call a function with the template as its first argument."""
        return function(self._template, *args, **kwargs)


def preload() -> None:
    """Do the part of a compile worker's start-up that is the same for all of them, after importing this module."""
    # Hashing Triton's own files takes a second.
    triton_key()
    # Triton imports this, and Gluon with it, only when it first compiles.
    importlib.import_module("triton.compiler.code_generator")


def shared_memory_error(shared: int, limit: int) -> str:
    """Return a message if a kernel needs more shared memory than the device has. Compiling does not check that."""
    return f"out of shared memory: needs {shared} bytes, and the device has {limit}" if shared > limit else ""


def meta_inputs(make_inputs: Callable[..., Any], shape: Shape) -> tuple[Any, ...]:
    """Call a template's `inputs` on the meta device, whose tensors have sizes and strides but no memory."""
    with SkipRandomFills():
        return as_tuple(make_inputs(dict(shape), torch.device("meta")))


def as_tuple(value: Any) -> tuple[Any, ...]:
    """Return a template function's result as a tuple, since it may be a single value."""
    return tuple(value) if isinstance(value, tuple | list) else (value,)
