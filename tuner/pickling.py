"""Pickles Triton kernels and the code around them, so that a worker can load them without running their script."""

import ast
import importlib
import inspect
import io
import linecache
import marshal
import sys
import textwrap
import types
from collections.abc import Callable, Mapping
from typing import Any

import cloudpickle
import triton
import triton.language as tl
from triton.runtime.interpreter import InterpretedFunction
from triton.runtime.jit import ConstexprFunction


def register_sources(sources: Mapping[str, list[str]]) -> None:
    """Make a pickler's `sources` readable in this process. Call it before unpickling."""
    # Triton and the version hash read a function's source, and a notebook's cells are in no file.
    for filename, lines in sources.items():
        linecache.cache[filename] = (sum(map(len, lines)), None, lines, filename)


class KernelPickler(cloudpickle.Pickler):
    """Extends cloudpickle to Triton's jit functions, and collects the source of the functions that it copies."""

    def __init__(self) -> None:
        self._buffer = io.BytesIO()
        super().__init__(self._buffer)
        self.sources: dict[str, list[str]] = {}
        self._modules_by_value: list[types.ModuleType] = []

    def dumps(self, value: Any) -> bytes:
        """Return the pickle of a value. Use a pickler only once."""
        try:
            self.dump(value)
        finally:
            for module in self._modules_by_value:
                cloudpickle.unregister_pickle_by_value(module)
        return self._buffer.getvalue()

    def imports_kernels_of(self, module: str) -> bool:
        """Return whether the worker should import this module's jit functions, and not get copies of them."""
        return _importable(module)

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, triton.JITFunction | InterpretedFunction | ConstexprFunction):
            return self._reduce_jit_function(value)
        if value is triton.jit:
            # In a captured program this is a wrapper from the start-up file, which a worker cannot import.
            return _import_name, ("triton", "jit")
        if isinstance(value, types.CodeType):
            # cloudpickle 3.1.3 drops a code object's file name, by which Triton finds the source.
            return marshal.loads, (marshal.dumps(value),)
        if isinstance(value, types.FunctionType | type) and not _importable(value.__module__):
            module = sys.modules.get(value.__module__)
            if module and module.__name__ not in cloudpickle.list_registry_pickle_by_value():
                cloudpickle.register_pickle_by_value(module)
                self._modules_by_value.append(module)
            if isinstance(value, types.FunctionType):
                self._add_source(value)
        return super().reducer_override(value)

    def _reduce_jit_function(self, jit: Any) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        """Pickle a jit function as its plain function, which the worker passes to `triton.jit` again.

        The worker may run with TRITON_INTERPRET=1 while this process does not, and the decorator reads that setting.
        """
        function = jit.fn
        module = function.__module__
        if self.imports_kernels_of(module) and vars(sys.modules[module]).get(function.__name__) is jit:
            return _import_name, (module, function.__name__)
        self._add_source(function)
        extra = _globals_in_source(function)
        if isinstance(jit, ConstexprFunction):
            return _decorate, (triton.constexpr_function, function, extra, {})
        if isinstance(jit, InterpretedFunction):
            return _decorate, (triton.jit, function, extra, jit.kwargs)
        options = ("version", "do_not_specialize", "do_not_specialize_on_alignment", "debug", "noinline")
        kwargs = {name: getattr(jit, name) for name in (*options, "launch_metadata")} | {"repr": jit._repr}
        return _decorate, (triton.jit, function, extra, kwargs)

    def _add_source(self, function: types.FunctionType) -> None:
        if lines := linecache.getlines(function.__code__.co_filename, function.__globals__):
            self.sources[function.__code__.co_filename] = lines


def _globals_in_source(function: types.FunctionType) -> dict[str, Any]:
    """Return the modules and types that a function's source names.

    Triton compiles from the source, whose annotations may name globals that the bytecode, and so cloudpickle, does not.
    """
    tree = ast.parse(textwrap.dedent(inspect.getsource(function)))
    names = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
    return {
        name: value
        for name, value in function.__globals__.items()
        if name in names
        and (_importable(value.__name__) if isinstance(value, types.ModuleType) else isinstance(value, type | tl.dtype))
    }


def _importable(module: str | None) -> bool:
    """Return whether a worker could import the module, which one that was only put into sys.modules it cannot."""
    package = (module or "__main__").partition(".")[0]
    return package != "__main__" and any(finder.find_spec(package, None) for finder in sys.meta_path)


def _import_name(module: str, name: str) -> Any:
    return getattr(importlib.import_module(module), name)


def _decorate(decorator: Any, function: types.FunctionType, extra: dict[str, Any], kwargs: dict[str, Any]) -> Any:
    function.__globals__.update(extra)
    return decorator(function, **kwargs)
