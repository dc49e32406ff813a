"""Makes Triton's interpreter faster, by skipping work that cannot change a result."""

import dataclasses
import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

import triton.language as tl
from triton.runtime import interpreter


@functools.cache
def patch() -> None:
    """Change the interpreter in this process. Calling it again does nothing."""
    builder = interpreter.interpreter_builder
    # The check repeats each integer operation in 64 bits, for an assertion that is dropped unless `debug` is set.
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)
    _patch_language_once_per_launch()


def _patch_language_once_per_launch() -> None:
    """Stop the interpreter from replacing all of `triton.language` again on each call of a helper function."""
    launch, patch_language = interpreter.GridExecutor.__call__, interpreter._patch_lang
    patched: set[ModuleType] = set()

    def launch_unpatched(self: Any, *args: Any, **kwargs: Any) -> Any:
        patched.clear()
        try:
            return launch(self, *args, **kwargs)
        finally:
            patched.clear()

    def patch_unless_patched(function: Callable[..., Any]) -> Any:
        modules = _language_modules(function)
        # Only the launch itself uses the result, and it comes first.
        if modules and modules <= patched:
            return None
        patched.update(modules)
        return patch_language(function)

    interpreter.GridExecutor.__call__, interpreter._patch_lang = launch_unpatched, patch_unless_patched


@functools.cache
def _language_modules(function: Callable[..., Any]) -> set[ModuleType]:
    """Return the modules that the interpreter patches for a function: those that its own module imports."""
    return {value for value in function.__globals__.values() if value is tl or value is tl.core}
