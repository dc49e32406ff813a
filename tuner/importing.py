"""Imports torch and Triton quickly in a child process."""

import atexit
import gc
import importlib
from types import ModuleType


def import_without_gc(module: str) -> ModuleType:
    """Import a module, and keep the garbage collector away from all that it creates, now and later."""
    # Collections slow the import, and in a fork they would copy the memory that it shares with the others.
    gc.disable()
    # Otherwise Triton's bindings list their objects as leaks, which hides why a worker exited.
    atexit.register(gc.unfreeze)
    try:
        return importlib.import_module(module)
    finally:
        gc.freeze()
        gc.enable()
