"""Hooks into Triton: intercepting kernel launches, and compiling without a device."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import triton
from triton.runtime.interpreter import InterpretedFunction

from tuner_kernels.common.operands import hash_helpers_first

# Takes the kernel, the launch's keyword arguments, and the real launch, which only compiles if given `warmup=True`.
Handler = Callable[[Any, dict[str, Any], functools.partial[Any]], Any]


@contextlib.contextmanager
def intercepted(handler: Handler) -> Iterator[None]:
    """Calls `handler` in place of every Triton kernel launch inside the `with` block."""
    originals = {kind: kind.run for kind in (triton.JITFunction, InterpretedFunction)}

    def hooked(original: Callable[..., Any]) -> Callable[..., Any]:
        def run(kernel: Any, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
            hash_helpers_first(kernel)
            return handler(
                kernel, kwargs, functools.partial(original, kernel, *args, grid=grid, warmup=warmup, **kwargs)
            )

        return run

    for kind, original in originals.items():
        kind.run = hooked(original)
    try:
        yield
    finally:
        for kind, original in originals.items():
            kind.run = original


def main_launch(launches: list[tuple[dict[str, Any], Any]], config: dict[str, Any]) -> tuple[dict[str, Any], Any]:
    """Picks a template's main kernel from (keyword arguments, value) pairs: the one passed the most config knobs."""
    return max(launches, key=lambda launch: len(launch[0].keys() & config), default=({}, None))


class _Driver:
    """A Triton driver with only the methods that compiling calls. It opens no device."""

    def __init__(self, target: Any) -> None:
        self._target = target

    def get_current_target(self) -> Any:
        return self._target

    def get_current_device(self) -> str:
        # Triton keeps its compiled kernels by device, and each target needs its own.
        return repr(self._target)

    def get_current_stream(self, device: object) -> int:
        return 0


def compile_for(target: Any) -> None:
    """Makes this process's Triton compile for a `GPUTarget`. The process can no longer launch kernels."""
    triton.runtime.driver.set_active(_Driver(target))


def build_launcher(compiled: Any) -> None:
    """Puts the C module that launches a compiled CUDA kernel into Triton's cache. It opens no device.

    Triton 3.6 runs the C compiler for each new signature, for about half a second. Triton 3.9 has one launcher for all.
    """
    if compiled.metadata.target.backend == "cuda":
        from triton.backends.nvidia import driver

        # The first launch meets the same error, and reports it.
        with contextlib.suppress(Exception):
            if hasattr(driver, "make_launcher"):
                driver.CudaLauncher(compiled.src, compiled.metadata)
