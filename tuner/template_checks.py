"""Turns an exception, a `sys.exit` or a result of the wrong type in a template's function into a one-line BadInput.

`templates.load` applies `guard` to a user's template, so its functions can be called directly. The exceptions are
`inputs` and `reference`, whose source is hashed: call those through `checked`, or inside `template_errors`.
"""

import contextlib
import copy
import functools
import inspect
import itertools
import math
import reprlib
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from tuner.errors import BadInput, describe_error
from tuner_kernels import Template

# For a space's values, and for `picks`.
MAX_VALUES = 200_000

_HASHED = ("inputs", "reference")
_REFUSE_WITH_VALUE_ERROR = ("derive", "check_shape")


class _WrongResult(Exception):
    """A function returned `result`, and not what `expected` describes."""

    def __init__(self, result: Any, expected: str) -> None:
        super().__init__(f"gives {reprlib.repr(result)}: make it {expected}")


def guard(template: Template) -> Template:
    """Return a copy of a template whose functions, other than `inputs`, `launch` and `reference`, are `checked`."""
    guarded = copy.copy(template)
    for field, check in _RESULT_CHECKS.items():
        value = getattr(template, field)
        if field in ("space", "default") and not callable(value):
            with template_errors(template, field):
                object.__setattr__(guarded, field, check(value))
        elif value is not None and field not in _HASHED:
            object.__setattr__(guarded, field, checked(template, field))
    return guarded


def checked(template: Template, field: str) -> Callable[..., Any]:
    """Return one of a template's functions, wrapped so that any failure or wrong result raises BadInput."""
    function, check = getattr(template, field), _RESULT_CHECKS[field]

    # `legal` and `cost` run up to a million times, so this does not enter a context manager.
    def call(*args: Any) -> Any:
        try:
            return check(function(*args))
        except (Exception, SystemExit) as error:
            raise _bad_input(template, field, error) from error

    return call


@contextlib.contextmanager
def template_errors(template: Template, field: str) -> Iterator[None]:
    """Raise BadInput for any failure in a block that calls the template's function `field`."""
    try:
        yield
    except (Exception, SystemExit) as error:
        raise _bad_input(template, field, error) from error


def _bad_input(template: Template, field: str, error: BaseException) -> BadInput:
    if isinstance(error, BadInput) or (isinstance(error, ValueError) and field in _REFUSE_WITH_VALUE_ERROR):
        return BadInput(str(error))
    if isinstance(error, torch.OutOfMemoryError | MemoryError) and field in (*_HASHED, "sample", "peers"):
        return BadInput(f"the shape's {field} cannot fit the device: use a smaller shape, or free its memory")
    problem = str(error) if isinstance(error, _WrongResult) else f"failed ({describe_error(error)}): fix it"
    return BadInput(f"{_location(getattr(template, field), error)}`{field}` of template {template.name} {problem}")


def _location(function: Any, error: BaseException) -> str:
    """Return "FILE:LINE: " for the last line that ran in the function's folder, or else for its definition."""
    while isinstance(function, functools.partial):
        function = function.func
    function = inspect.unwrap(function)
    if callable(function) and not inspect.isroutine(function):
        function = type(function).__call__
    if not (code := getattr(function, "__code__", None)):
        return ""
    folder, file, line = Path(code.co_filename).parent, code.co_filename, code.co_firstlineno
    for frame, number in traceback.walk_tb(error.__traceback__):
        if Path(frame.f_code.co_filename).parent == folder:
            file, line = frame.f_code.co_filename, number
    return f"{file}:{line}: "


def _dict(result: Any) -> dict[str, Any]:
    if not (isinstance(result, Mapping) and all(isinstance(name, str) for name in result)):
        raise _WrongResult(result, "a dict whose keys are names")
    return dict(result)


def _list(result: Any) -> list[Any]:
    if isinstance(result, str | Mapping) or not isinstance(result, Iterable):
        raise _WrongResult(result, "a list")
    values = list(itertools.islice(result, MAX_VALUES + 1))
    if len(values) > MAX_VALUES:
        raise _WrongResult(result, f"a list of at most {MAX_VALUES:,} values")
    return values


def _truth(result: Any) -> bool:
    # A reason for refusing, as text or in a tuple, would count as True. So would a generator that lacks its `all`.
    if result and result is not True and isinstance(result, str | tuple | Iterator):
        raise _WrongResult(result, "True or False")
    return bool(result)


def _cost(result: Any) -> float:
    if not (hasattr(result, "__float__") and result > 0):
        raise _WrongResult(result, "a positive number")
    return float(result)


def _amount(result: Any) -> float:
    if not (hasattr(result, "__float__") and 0 <= result < math.inf):
        raise _WrongResult(result, "a finite number, 0 or more")
    return float(result)


def _no_refusal(result: Any) -> None:
    if result is False or isinstance(result, str | Exception):
        raise _WrongResult(result, "raise ValueError to refuse a shape")


def _inputs(result: Any) -> Any:
    if result is None or isinstance(result, str | Iterator):
        raise _WrongResult(result, "a tuple of inputs")
    return result


def _sample(result: Any) -> Any:
    match result:
        case (tuple() | list(), select) if callable(select):
            return result
    raise _WrongResult(result, "a tuple of inputs, and a function that selects their rows")


def _peers(result: Any) -> dict[str, Any]:
    if not all(map(callable, _dict(result).values())):
        raise _WrongResult(result, "a dict of functions")
    return dict(result)


_RESULT_CHECKS: dict[str, Callable[[Any], Any]] = {
    "space": lambda result: {name: _list(values) for name, values in _dict(result).items()},
    "default": _dict,
    "legal": _truth,
    "picks": lambda result: [_dict(pick) for pick in _list(result)],
    "cost": _cost,
    "derive": _dict,
    "check_shape": _no_refusal,
    "flops": _amount,
    "bytes": _amount,
    "sample": _sample,
    "peers": _peers,
    "inputs": _inputs,
}
