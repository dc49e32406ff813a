"""Loads a template in the main process and in each worker, from a spec that can be sent to them.

A spec is a built-in's name, `FILE.py:NAME`, or a `PickledTemplate` for a Template object from a script or a notebook.
"""

import ast
import importlib
import importlib.util
import inspect
import io
import linecache
import marshal
import os
import pickle
import sys
import textwrap
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeAlias

import cloudpickle
import triton
import triton.language as tl
from triton.runtime.interpreter import InterpretedFunction
from triton.runtime.jit import ConstexprFunction

from tuner.errors import BadInput, describe_error, unknown_name
from tuner.template_checks import guard
from tuner_kernels import Template
from tuner_kernels.registry import TEMPLATES


class PickledTemplate:
    """A Template object in a form that workers can load without running the script or the cell that defined it."""

    def __init__(self, template: Template) -> None:
        self._template: Template | None = template
        self._name = template.name
        pickler = _TemplatePickler(buffer := io.BytesIO())
        try:
            pickler.dump(template)
        except Exception as error:
            raise BadInput(
                f"template {template.name} cannot be sent to the workers ({describe_error(error)}): keep such objects "
                "out of the globals that its functions use, or pass it as FILE.py:NAME"
            ) from error
        finally:
            for module in pickler.modules_by_value:
                cloudpickle.unregister_pickle_by_value(module)
        self._pickled, self._sources = buffer.getvalue(), pickler.sources

    def load(self) -> Template:
        """Return the template, which in a worker is unpickled on first use."""
        if self._template is None:
            # Triton and the version hash read a function's source, and a notebook's cells are in no file.
            for filename, lines in self._sources.items():
                linecache.cache[filename] = (sum(map(len, lines)), None, lines, filename)
            self._template = pickle.loads(self._pickled)
        return self._template

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_template": None}

    def __str__(self) -> str:
        return self._name


TemplateSpec: TypeAlias = str | PickledTemplate


def spec_of(kernel: str | Template | PickledTemplate) -> TemplateSpec:
    """Return the spec for what a user passed as `kernel`."""
    if isinstance(kernel, Template):
        _check_name(kernel)
        return kernel.name if TEMPLATES.get(kernel.name) is kernel else PickledTemplate(kernel)
    if not isinstance(kernel, str | PickledTemplate):
        raise BadInput(f"kernel is a {type(kernel).__name__}: give a built-in's name, FILE.py:NAME, or a Template")
    return kernel


def load(spec: TemplateSpec) -> Template:
    """Return the template that a spec names. A file is run again on each call, and a user's template is guarded."""
    if isinstance(spec, PickledTemplate):
        return guard(spec.load())
    file, colon, name = spec.rpartition(":")
    if not colon and not spec.endswith(".py"):
        if spec.lower() not in TEMPLATES:
            raise unknown_name("kernel", spec, [*TEMPLATES, "FILE.py:NAME"])
        return TEMPLATES[spec.lower()]
    path = Path(os.path.expanduser(file if colon else spec))
    found = {key: value for key, value in vars(_import_file(path)).items() if isinstance(value, Template)}
    if not found:
        raise BadInput(f"{path} defines no Template: see docs/templates.md")
    if not colon:
        raise BadInput(f"{spec} names no template: write {spec}:{next(iter(found))}")
    if name not in found:
        raise unknown_name(f"template in {path}", name, found)
    _check_name(found[name])
    return guard(found[name])


def _check_name(template: Template) -> None:
    if TEMPLATES.get(template.name, template).launch is not template.launch:
        raise BadInput(
            f"{template.name!r} is a built-in kernel, whose ops would run these configs: rename the template"
        )


def _import_file(path: Path) -> types.ModuleType:
    if not os.path.isfile(path) or path.suffix != ".py":
        raise BadInput(f"there is no Python file at {path}: give --kernel as FILE.py:NAME")
    path = path.resolve()
    # As for a script, the modules beside it can be imported. They must not shadow what the tuner imports later.
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    spec = importlib.util.spec_from_file_location(f"tuner_template_{path.stem.replace('.', '_')}", path)
    assert spec is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    try:
        # Compiled from the text: a cached .pyc can miss an edit made within the same second.
        exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(module))
    except (Exception, SystemExit) as error:
        raise BadInput(f"{path} cannot be imported ({describe_error(error)}): fix the file") from error
    return module


class _TemplatePickler(cloudpickle.Pickler):
    """Extends cloudpickle to Triton's jit functions, and collects the source of the functions that it copies."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.sources: dict[str, list[str]] = {}
        self.modules_by_value: list[types.ModuleType] = []

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, triton.JITFunction | InterpretedFunction | ConstexprFunction):
            return self._reduce_jit_function(value)
        if isinstance(value, types.CodeType):
            # cloudpickle 3.1.3 drops a code object's file name, by which Triton finds the source.
            return marshal.loads, (marshal.dumps(value),)
        if isinstance(value, types.FunctionType | type) and not _importable(value.__module__):
            module = sys.modules.get(value.__module__)
            if module and module.__name__ not in cloudpickle.list_registry_pickle_by_value():
                cloudpickle.register_pickle_by_value(module)
                self.modules_by_value.append(module)
            if isinstance(value, types.FunctionType):
                self._add_source(value)
        return super().reducer_override(value)

    def _reduce_jit_function(self, jit: Any) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        """Pickle a jit function as its plain function, which the worker passes to `triton.jit` again.

        The worker may run with TRITON_INTERPRET=1 while this process does not, and the decorator reads that setting.
        """
        function = jit.fn
        if _importable(module := function.__module__) and vars(sys.modules[module]).get(function.__name__) is jit:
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
