"""Steps between a template's `launch` and Triton."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import triton
from triton.runtime.interpreter import InterpretedFunction

# (the kernel, the launch's keyword arguments, a function that carries it out, or with `warmup=True` only compiles it)
Handler = Callable[[Any, dict[str, Any], functools.partial[Any]], Any]


@contextlib.contextmanager
def intercepted(handler: Handler) -> Iterator[None]:
    """Hands every kernel launch in the block to `handler`."""
    originals = {kind: kind.run for kind in (triton.JITFunction, InterpretedFunction)}

    def through(original: Callable[..., Any]) -> Callable[..., Any]:
        def run(kernel: Any, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
            return handler(
                kernel, kwargs, functools.partial(original, kernel, *args, grid=grid, warmup=warmup, **kwargs)
            )

        return run

    for kind, original in originals.items():
        kind.run = through(original)
    try:
        yield
    finally:
        for kind, original in originals.items():
            kind.run = original


def main_launch(launches: list[tuple[dict[str, Any], Any]], config: dict[str, Any]) -> tuple[dict[str, Any], Any]:
    """Of (keyword arguments, anything) pairs, the one that was given most of the config."""
    return max(launches, key=lambda launch: len(launch[0].keys() & config), default=({}, None))


class _Driver:
    """Answers the few questions that compiling asks of a driver, without opening a device."""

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
    """From now on this process compiles for `target`, and can launch nothing."""
    triton.runtime.driver.set_active(_Driver(target))
