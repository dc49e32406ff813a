"""Runs single functions of a package from its source files, without importing the package.

A module's top-level statement runs only when something uses the name that it defines. So a function needs neither the
other imports of its file, nor whatever its package does on import.
"""

import ast
import builtins
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any


class LazyPackage:
    """The modules of the package in `folder`. `replaced` gives, by module, values to use in place of some names."""

    def __init__(self, folder: Path, replaced: Mapping[str, Mapping[str, Any]]) -> None:
        self._folder, self._replaced = folder, replaced
        self._modules: dict[str, LazyModule] = {}

    def module(self, name: str) -> "LazyModule":
        """Return the module with this full name."""
        if name not in self._modules:
            path = self._folder.parent.joinpath(*name.split("."))
            file = path / "__init__.py" if path.is_dir() else path.with_suffix(".py")
            if not (file.is_file() or name in self._replaced):
                raise ModuleNotFoundError(f"there is no {file}", name=name)
            names = _Globals(file, self._replaced.get(name, {}))
            names |= {"__name__": name, "__builtins__": vars(builtins) | {"__import__": self._import}}
            self._modules[name] = LazyModule(self, names)
        return self._modules[name]

    def _import(
        self, name: str, globals: Any = None, locals: Any = None, fromlist: Sequence[str] = (), level: int = 0
    ) -> Any:
        if level:
            name = ".".join(
                filter(None, [*Path(globals["__file__"]).relative_to(self._folder.parent).parts[:-level], name])
            )
        if name.partition(".")[0] != self._folder.name:
            return __import__(name, globals, locals, fromlist)
        return self.module(name if fromlist else self._folder.name)


class LazyModule:
    """A module of a `LazyPackage`. Its attributes are its own names, and then its submodules."""

    def __init__(self, package: LazyPackage, names: "_Globals") -> None:
        self._package, self._names = package, names

    def __getattr__(self, name: str) -> Any:
        if self._names.defines(name):
            return self._names[name]
        if self._names.defines("__getattr__") and not self._names.is_package:
            return self._names["__getattr__"](name)
        try:
            return self._package.module(f"{self._names['__name__']}.{name}")
        except ModuleNotFoundError:
            raise AttributeError(f"{self._names['__file__']} does not define {name}") from None


class _Globals(dict[str, Any]):
    """A module's globals. Looking up a missing name runs the top-level statement that defines it."""

    def __init__(self, file: Path, given: Mapping[str, Any]) -> None:
        super().__init__(given, __file__=str(file))
        self.is_package = file.name == "__init__.py"
        body = ast.parse(file.read_bytes(), file).body if file.is_file() else []
        self._statements = {name: statement for each in body for name, statement in _definitions(each)}

    def defines(self, name: str) -> bool:
        return name in self or name in self._statements

    def __missing__(self, name: str) -> Any:
        statement = self._statements[name]
        if isinstance(statement, ast.FunctionDef) and any("jit" in ast.unparse(x) for x in statement.decorator_list):
            # Triton copies a kernel's globals, so all that the kernel uses must be there first.
            for node in ast.walk(statement):
                if isinstance(node, ast.Name) and node.id != name and self.defines(node.id):
                    self[node.id]
        # The file's name and line numbers are kept, since Triton reads a kernel's text from there.
        exec(compile(ast.Module([statement], []), self["__file__"], "exec", dont_inherit=True), self)
        return self[name]


def _definitions(statement: ast.stmt) -> list[tuple[str, ast.stmt]]:
    """Return the names that a top-level statement defines, each with a statement that defines no more than needed."""
    match statement:
        case ast.FunctionDef(name=name) | ast.ClassDef(name=name) | ast.AnnAssign(target=ast.Name(id=name)):
            return [(name, statement)]
        case ast.Assign(targets=targets):
            return [(target.id, statement) for target in targets if isinstance(target, ast.Name)]
        case ast.Import(names=aliases):
            return [(alias.asname or alias.name.partition(".")[0], statement) for alias in aliases]
        case ast.ImportFrom(module=module, names=aliases, level=level):
            single = (ast.copy_location(ast.ImportFrom(module, [alias], level), statement) for alias in aliases)
            return [(each.names[0].asname or each.names[0].name, each) for each in single]
    return []
