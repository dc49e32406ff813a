"""Hashes the source that a function can reach, which is the version of a user's template.

It covers helpers and constants, and ignores paths, comments, layout and the Python version. Triton's own cache key
changes with line numbers and knows nothing of host code.
"""

import ast
import contextlib
import copy
import functools
import hashlib
import importlib
import inspect
import linecache
import re
import sys
import types
from collections.abc import Iterable, Iterator, Mapping
from pathlib import PurePath
from typing import Any

import torch
from triton.runtime.jit import KernelInterface

from tuner_kernels.backends import hardware_of
from tuner_kernels.template import Template

# Their source is not hashed: results are keyed by the Triton version anyway, and the others do not change a kernel.
_LIBRARIES = {"numpy", "torch", "triton", *sys.stdlib_module_names}
_NOT_CODE = {"type_comment", "type_params", "kind", "ctx", "returns"}
# Only `inputs` runs these, so they belong to the version of the accuracy check, not of the kernel.
_CONSTRUCTORS = {"__new__", "__init__", "__post_init__"}
_MISSING = object()


def fingerprint(template: Template) -> str:
    """Hash the source that `launch` reaches, with the methods that it uses of the objects that `inputs` makes."""
    launch, inputs = _SourceWalker(), _SourceWalker()
    parts = list(launch.value(template.launch))
    list(inputs.value(template.inputs))
    # One object's method may use another's, so this repeats until nothing is added.
    while more := [part for kind in inputs.classes() for part in launch.used_members(kind)]:
        parts += more
    return _hash(parts)


def digest(value: Any) -> str:
    """Hash a value, and all the source that it reaches."""
    return _hash(_SourceWalker().value(value))


def kernel_digest(function: types.FunctionType) -> str:
    """Hash a jit function's plain function like `digest`, but without decorators, which may reach host-side state."""
    return _hash(_SourceWalker(decorators=False).value(function))


def _hash(parts: Iterable[str]) -> str:
    return hashlib.sha256("\n".join(parts).encode()).hexdigest()[:16]


class _SourceWalker:
    """Yields the text to hash for each value that it is given, and visits each object once."""

    def __init__(self, decorators: bool = True) -> None:
        self._decorators = decorators
        self._seen: dict[int, object] = {}
        self._attributes: set[str] = set()  # that the visited code reads, of any object
        self._members: set[tuple[type, str]] = set()

    def classes(self) -> list[type]:
        """Return the user's classes that have been visited."""
        return [x for x in self._seen.values() if isinstance(x, type) and not _in_library(x)]

    def used_members(self, kind: type) -> Iterator[str]:
        """Yield the members of a class that the visited code may use, if one of them is a method."""
        if id(kind) in self._seen:
            return
        written = {name: member for name, member in sorted(vars(kind).items()) if _is_handwritten(name, member)}
        methods = {name for name, member in written.items() if _is_method(member) and name not in _CONSTRUCTORS}
        # Operators and a torch module's `forward` are called without being named, and getattr can name anything.
        used = {name for name in written if name in self._attributes or "getattr" in self._attributes}
        used |= {name for name in methods if name == "forward" or (name.startswith("__") and name.endswith("__"))}
        if used & methods:
            for name in sorted(used - _CONSTRUCTORS):
                if (kind, name) not in self._members:
                    self._members.add((kind, name))
                    yield from self.value((name, written[name]))

    def value(self, x: Any) -> Iterator[str]:
        """Yield the text for a value, and for everything that it reaches."""
        if x is None or isinstance(x, int | float | complex | str | bytes | range):
            yield repr(x)
        elif isinstance(x, PurePath) or x is hardware_of:
            # Paths differ between machines, and the device is already part of a result's key.
            return
        elif isinstance(x, types.FunctionType) and x.__module__ == "tuner_kernels.runtime.pinned":
            # A kernel's source names its decorators. The table lookup behind @pinned is no part of the kernel.
            return
        elif isinstance(x, tuple):
            for item in x:
                yield from self.value(item)
        elif isinstance(x, set | frozenset):
            yield from sorted("".join(_SourceWalker().value(item)) for item in x)
        elif id(x) not in self._seen:
            self._seen[id(x)] = x
            yield from self._object(x)

    def _object(self, x: Any) -> Iterator[str]:
        if isinstance(x, list | Mapping):
            yield from self.value(tuple(x.items() if isinstance(x, Mapping) else x))
        elif isinstance(x, types.ModuleType):
            # A module that is passed around can be asked for any of its functions.
            if x.__name__.split(".")[0] not in _LIBRARIES:
                yield from self.value(tuple(member for _, member in sorted(vars(x).items()) if _is_code(member)))
        elif isinstance(x, torch.Tensor):
            yield str(x) if x.is_meta else repr((x.dtype, x.tolist()))
        elif isinstance(x, functools.partial):
            yield from self.value((x.func, x.args, x.keywords))
        elif isinstance(x, types.MethodType):
            yield from self.value((x.__func__, x.__self__))
        elif isinstance(x, property | functools.cached_property):
            yield from self.value(x.fget if isinstance(x, property) else x.func)
        elif isinstance(x, type) and not _in_library(x):
            members = [(name, member) for name, member in sorted(vars(x).items()) if _is_handwritten(name, member)]
            yield from self.value((x.__name__, x.__bases__, *members))
        elif isinstance(x, types.FunctionType) and x.__globals__.get("__name__", "").split(".")[0] not in _LIBRARIES:
            yield from self._function(x)
        elif isinstance(x, KernelInterface) and type(x).__module__.startswith("tuner_kernels."):
            # Pinning a kernel does not change it.
            yield from self.value(x.fn)
        elif isinstance(x, Template):
            yield from self.value(x.launch)
        elif not isinstance(x, type) and not _in_library(type(x)):
            slots = {name: getattr(x, name, None) for name in getattr(x, "__slots__", ())}
            yield from self.value((type(x), getattr(x, "__dict__", slots)))
        else:
            yield from self._library_object(x)

    def _library_object(self, x: Any) -> Iterator[str]:
        """Yield what a library's wrapper holds: a jit function's source, a heuristic's rules, a constexpr's value."""
        state = {} if isinstance(x, type) else getattr(x, "__dict__", {})
        if isinstance(x, staticmethod | classmethod):
            yield from self.value(x.__func__)
        elif isinstance(x, types.SimpleNamespace):
            yield from self.value(state)
        elif wrapped := [state[name] for name in ("fn", "values", "value", "__wrapped__", "_init_fn") if name in state]:
            yield from self.value(tuple(wrapped))
        elif isinstance(x, types.FunctionType) and "<locals>" in x.__qualname__:
            # Such as `kernel[grid]`.
            captured = inspect.getclosurevars(x).nonlocals.values()
            yield from self.value(tuple(each for each in captured if _is_code(each) or isinstance(each, tuple)))
        elif hasattr(x, "__name__"):
            yield str(x.__name__)
        elif type(x).__module__.split(".")[0] in ("numpy", "torch", "triton"):
            yield re.sub(r" at 0x\w+", "", str(x))

    def _function(self, function: types.FunctionType) -> Iterator[str]:
        node = _definition(function.__code__)
        scope = dict(function.__globals__)
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):
                scope[name] = cell.cell_contents
        if node is None:
            # A generated method has no source, so only its name and its closure are hashed.
            yield from self.value((function.__name__, tuple(scope.get(name) for name in function.__code__.co_freevars)))
            return
        if isinstance(node, ast.FunctionDef) and not self._decorators:
            node = copy.copy(node)
            node.decorator_list = []
        yield _normalized_ast(node)
        self._attributes |= {part.attr for part in ast.walk(node) if isinstance(part, ast.Attribute)}
        self._attributes |= {"getattr"} & set(function.__code__.co_names)
        yield from self.value((function.__defaults__, function.__kwdefaults__))
        for name in (*function.__code__.co_varnames, *function.__code__.co_cellvars, "__file__", "__name__"):
            scope.pop(name, None)
        scope |= _imports(node, function.__globals__.get("__package__"))
        for path in dict.fromkeys(_names(node)):
            if (target := _resolve(path, scope)) is not _MISSING:
                yield from self.value(target)


def _in_library(kind: type) -> bool:
    return (kind.__module__ or "").split(".")[0] in _LIBRARIES


def _is_code(x: Any) -> bool:
    return isinstance(x, types.FunctionType | KernelInterface) or hasattr(x, "__wrapped__")


def _is_method(member: Any) -> bool:
    return _is_code(member) or isinstance(member, property | functools.cached_property | functools.partialmethod)


def _is_handwritten(name: str, member: Any) -> bool:
    """Return whether a class's author wrote this member. Those that Python or a decorator adds vary by version."""
    if isinstance(function := inspect.unwrap(member), types.FunctionType):
        # A notebook's cell has a name in angle brackets too, but it has source.
        generated = function.__code__.co_filename.startswith("<") and _definition(function.__code__) is None
        return not generated and function.__globals__.get("__name__") not in _LIBRARIES
    return not name.startswith("__") and name not in ("_abc_impl", "_is_protocol", "_is_runtime_protocol")


def _definition(code: types.CodeType) -> ast.AST | None:
    """Find the syntax tree of the function or lambda that compiled to this code."""
    source = "".join(linecache.getlines(code.co_filename))
    found = [
        node
        for node in _definitions(source)
        if getattr(node, "name", "<lambda>") == code.co_name
        and min(part.lineno for part in (node, *getattr(node, "decorator_list", ()))) == code.co_firstlineno
    ]
    # Lambdas can share a line. The right one is the innermost whose body holds most of this code's instructions.
    spots = [(line, column) for line, _, column, _ in code.co_positions() if line and column]

    def instructions_in(node: Any) -> int:
        body = node.body if isinstance(node, ast.Lambda) else node
        return sum((body.lineno, body.col_offset) <= spot < (body.end_lineno, body.end_col_offset) for spot in spots)

    return max(reversed(found), key=instructions_in, default=None)


@functools.lru_cache(64)
def _definitions(source: str) -> list[ast.FunctionDef | ast.Lambda]:
    return [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.FunctionDef | ast.Lambda)]


def _normalized_ast(node: Any) -> str:
    if isinstance(node, list):
        return "[" + ",".join(_normalized_ast(item) for item in node if not _is_docstring(item)) + "]"
    if not isinstance(node, ast.AST):
        return repr(node)
    fields = [(name, value) for name, value in ast.iter_fields(node) if name not in _NOT_CODE]
    parts = [f"{name}={_normalized_ast(value)}" for name, value in fields if value is not None and value != []]
    if isinstance(node, ast.JoinedStr):
        # Some Python versions pad an f-string with empty pieces.
        parts = [_normalized_ast(piece) for piece in node.values if getattr(piece, "value", None) != ""]
    return f"{type(node).__name__}({','.join(parts)})"


def _is_docstring(node: Any) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


def _names(node: ast.AST) -> Iterator[tuple[str, ...]]:
    """Yield the dotted names that the code reads, except in annotations."""
    path, root = [], node
    while isinstance(root, ast.Attribute):
        path.append(root.attr)
        root = root.value
    if isinstance(root, ast.Name):
        yield (root.id, *reversed(path))
        return
    for field, value in ast.iter_fields(root):
        for child in value if isinstance(value, list) else [value]:
            if isinstance(child, ast.AST) and field not in ("annotation", "returns"):
                yield from _names(child)


def _resolve(path: tuple[str, ...], scope: dict[str, Any]) -> Any:
    target = scope.get(path[0], _MISSING)
    if target is torch and path[1:2] == ("ops",):
        return torch._library.custom_ops.OPDEFS.get("::".join(path[2:4]), _MISSING)
    for attribute in path[1:]:
        if not isinstance(target, types.ModuleType) or target.__name__.split(".")[0] in _LIBRARIES:
            break
        target = getattr(target, attribute, _MISSING)
    return target


def _imports(node: ast.AST, package: str | None) -> dict[str, Any]:
    """Return the names that import statements inside a function bind, with their values."""
    bound: dict[str, Any] = {}
    for statement in ast.walk(node):
        with contextlib.suppress(ImportError):
            if isinstance(statement, ast.Import):
                for alias in statement.names:
                    module, top = importlib.import_module(alias.name), alias.name.split(".")[0]
                    bound[alias.asname or top] = module if alias.asname else sys.modules[top]
            elif isinstance(statement, ast.ImportFrom):
                names = [alias.name for alias in statement.names]
                module = __import__(statement.module or "", {"__package__": package}, {}, names, statement.level)
                bound |= {alias.asname or alias.name: getattr(module, alias.name, None) for alias in statement.names}
    return bound
