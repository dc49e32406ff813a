"""Symbolic integers, and the Python function that is generated from a trace of them."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch

# What a generated function returns if one of its guards fails.
GUARD_FAILED = object()


class NotTraceableError(Exception):
    """The traced code did something that a generated function cannot repeat."""


class Program:
    """Collects the source of a function of one tuple, `values`: first its guards, and then its body."""

    def __init__(self) -> None:
        # A dict, to keep the order and drop repeats. Its lines must have no effect that a failed guard would undo.
        self.guards: dict[str, None] = {}
        self._constants: list[Any] = []
        self._symbols: dict[int, Symbol] = {}

    def require(self, condition: str) -> None:
        """Add a guard."""
        self.guards[f"if not ({condition}): return FAILED"] = None

    def symbol(self, source: str, value: int) -> "Symbol":
        """Return a symbol for an integer input. Inputs that are equal share one, and so share its guards."""
        if value in self._symbols:
            self.require(f"{source} == {self._symbols[value].source}")
        else:
            self._symbols[value] = Symbol(self, f"n{len(self._symbols)}", value)
            self.guards[f"{self._symbols[value].source} = {source}"] = None
        return self._symbols[value]

    def source_of(self, value: Any) -> str:
        """Return an expression for a value, which may be or hold symbols."""
        if isinstance(value, Symbol):
            return value.source
        if isinstance(value, torch.Tensor):
            raise NotTraceableError("a tensor cannot be a constant")
        if has_symbols(value):
            if isinstance(value, dict):
                return "{" + "".join(f"{name!r}: {self.source_of(each)}, " for name, each in value.items()) + "}"
            items = "".join(f"{self.source_of(each)}, " for each in value)
            return f"[{items}]" if isinstance(value, list) else f"({items})"
        self._constants.append(value)
        return f"c{len(self._constants) - 1}"

    def call(self, function: Callable[..., Any], *args: Any) -> str:
        """Return an expression that calls a function."""
        return f"{self.source_of(function)}({', '.join(map(self.source_of, args))})"

    def build(self, body: list[str]) -> Callable[[tuple[Any, ...]], Any]:
        """Return the function. Constants are in its closure, so that programs that differ only in them compile once."""
        names = ", ".join(f"c{index}" for index in range(len(self._constants)))
        lines = "".join(f"  {line}\n" for line in (*self.guards, *body))
        return _compile(f"def make({names}):\n def plan(values):\n{lines} return plan")(*self._constants)


def _arithmetic(sign: str, function: Callable[[int, int], int], reflected: bool = False) -> Callable[..., "Symbol"]:
    def method(self: "Symbol", other: Any) -> "Symbol":
        left, right = (other, self) if reflected else (self, other)
        source = f"({_operand(left)} {sign} {_operand(right)})"
        return Symbol(self.program, source, function(concrete(left), concrete(right)))

    return method


def _comparison(sign: str, opposite: str, function: Callable[[int, int], bool]) -> Callable[..., bool]:
    def method(self: "Symbol", other: Any) -> bool:
        source, result = _operand(other), function(self.value, concrete(other))
        self.program.require(f"{self.source} {sign if result else opposite} {source}")
        return result

    return method


class Symbol:
    """An integer that may differ between calls. Arithmetic builds an expression, and a comparison adds a guard.

    It has no hash and no `__index__`, so any use that the guards would not capture raises TypeError.
    """

    __slots__ = ("program", "source", "value")

    def __init__(self, program: Program, source: str, value: int) -> None:
        self.program, self.source, self.value = program, source, value

    __add__, __radd__ = _arithmetic("+", operator.add), _arithmetic("+", operator.add, True)
    __sub__, __rsub__ = _arithmetic("-", operator.sub), _arithmetic("-", operator.sub, True)
    __mul__, __rmul__ = _arithmetic("*", operator.mul), _arithmetic("*", operator.mul, True)
    __floordiv__, __rfloordiv__ = _arithmetic("//", operator.floordiv), _arithmetic("//", operator.floordiv, True)
    __mod__ = _arithmetic("%", operator.mod)
    __eq__, __ne__ = _comparison("==", "!=", operator.eq), _comparison("!=", "==", operator.ne)
    __lt__, __ge__ = _comparison("<", ">=", operator.lt), _comparison(">=", "<", operator.ge)
    __gt__, __le__ = _comparison(">", "<=", operator.gt), _comparison("<=", ">", operator.le)
    __hash__ = None  # type: ignore[assignment]

    def __bool__(self) -> bool:
        return self != 0

    def __neg__(self) -> "Symbol":
        return 0 - self

    def guard(self, condition: str, holds: bool) -> None:
        """Require that a condition on this integer, written with `{}`, stays as true or false as it is now."""
        self.program.require(("" if holds else "not ") + condition.format(self.source))


def as_int(value: Any) -> Any:
    """Return `int(value)`, or a symbol as it is."""
    return value if isinstance(value, Symbol) else int(value)


def has_symbols(value: Any) -> bool:
    """Return whether a value is a symbol, or a tuple, list or dict that holds one."""
    if isinstance(value, (tuple, list, dict)):
        return any(map(has_symbols, value.values() if isinstance(value, dict) else value))
    return isinstance(value, Symbol)


def concrete(value: Any) -> Any:
    """Return a value with each symbol replaced by its integer in the traced call. It adds no guard."""
    if isinstance(value, Symbol):
        return value.value
    if type(value) is dict:
        return {name: concrete(each) for name, each in value.items()}
    return type(value)(map(concrete, value)) if type(value) in (tuple, list) else value


def _operand(value: Any) -> str:
    if isinstance(value, Symbol):
        return value.source
    if type(value) is not int:
        raise NotTraceableError(f"a symbol was combined with a {type(value).__name__}")
    return str(value)


@functools.lru_cache(512)
def _compile(source: str) -> Callable[..., Any]:
    names: dict[str, Any] = {"FAILED": GUARD_FAILED}
    exec(compile(source, "<launch plan>", "exec"), names)
    return names["make"]
