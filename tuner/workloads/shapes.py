"""Parses and validates one shape, and fills in the keys that were left out."""

import math
import re
from collections.abc import Mapping
from typing import Any

from tuner.errors import BadInput, unknown_name
from tuner.files import UNDECODABLE
from tuner.workloads import lengths_file
from tuner_kernels import Key, Template
from tuner_kernels.template import Shape

# The sign between sizes. Saved as cp1252, a multiplication sign is undecodable.
TIMES = f"[xX\u00d7{UNDECODABLE}]"

MAX_TEXT_LENGTH = 2**20
# Numbers are read as floats, which hold every integer below this.
_MAX_INTEGER = 2**53

_DTYPE_SPELLINGS = {"bfloat16": "bf16", "float16": "fp16", "half": "fp16", "float32": "fp32", "float": "fp32"}
_SHORT_DTYPES = {"f16": "fp16", "f32": "fp32", "i8": "int8"}
_BOOLEANS = {"true": 1, "false": 0}


def parse(template: Template, text: str) -> Shape:
    """Returns the full shape for text such as `m=8,n=16,k=32`, `8x16x32` or `8x16x32,bias=1`. Raises BadInput."""
    given: dict[str, Any] = {}
    for name, value in pairs(template, text):
        if name.lower() in given:
            raise BadInput(f"{name} is given twice in shape {text!r}: keep one")
        given[name.lower()] = value
    return complete(template, given)


def pairs(template: Template, text: str) -> list[tuple[str, str]]:
    """Splits a shape's text into names and values, without validating them."""
    _check_length("a shape", text)
    plain = _normalize_sizes(" ".join(text.split()))
    parts = [part for part in re.split(r"[, ]+", re.sub(" ?= ?", "=", plain)) if part]
    found = _short_form(template, parts.pop(0)) if parts and "=" not in parts[0] else []
    for part in parts:
        name, equals, value = part.partition("=")
        if not (name and equals and value):
            raise BadInput(f"cannot read {part!r} in shape {text!r}: write name=value")
        found.append((name, value))
    return found


def accepted(template: Template) -> dict[str, Key]:
    """Returns the keys that a user may give: the template's own, and shorthands such as `s` for `sq` and `sk`."""
    keys = template.keys
    return keys | {key.same_as: key for key in keys.values() if key.same_as and key.same_as not in keys}


def complete(template: Template, given: Mapping[str, Any]) -> Shape:
    """Validates the given keys, and returns the shape with derived and default values filled in. Raises BadInput."""
    keys, kinds = template.keys, accepted(template)
    names = {name.lower(): name for name in kinds}
    for name in map(str, given):
        if name.lower() not in names:
            raise unknown_name(f"{template.name} shape key", name, names.values())
    values = {names[name.lower()]: value for name, value in given.items()}
    for shorthand in values.keys() - keys.keys():
        if all(name in values for name, key in keys.items() if key.same_as == shorthand):
            raise BadInput(f"{shorthand} is given along with every key that it stands for: drop it")

    values = {name: value_of(name, kinds[name], value) for name, value in values.items()}
    if template.name in ("attn-varlen", "attn-varlen-bwd") and "lengths" in values:
        values["lengths"] = lengths_file.resolve(values["lengths"])
    try:
        shape = _fill_defaults(template, template.derive(values) if template.derive else values)
        if template.check_shape:
            template.check_shape(shape)
    except ValueError as error:
        raise BadInput(str(error)) from error
    return shape


def key_rules(template: Template) -> dict[str, Any]:
    """Describes the template's keys as JSON, so that stored shapes can be read without it. See `Study.key_rules`."""
    return {
        "defaults": {name: key.default for name, key in template.keys.items() if key.default is not None},
        "same_as": {name: key.same_as for name, key in template.keys.items() if key.same_as},
        "sample": [name for name, key in template.keys.items() if key.sample],
    }


def _fill_defaults(template: Template, values: Shape) -> Shape:
    shape: Shape = {}
    for name, key in template.keys.items():
        source = name if name in values or not key.same_as else key.same_as
        value = values.get(source, shape.get(source, key.default))
        if value is None:
            raise BadInput(f"the {template.name} shape lacks {source}: add {source}=...")
        shape[name] = value_of(source, key, value)
    return shape


def _check_length(what: str, text: str) -> None:
    if len(text) > MAX_TEXT_LENGTH:
        raise BadInput(f"{what} is over the limit of {MAX_TEXT_LENGTH:,} characters: shorten it")


def _normalize_sizes(text: str) -> str:
    """Rewrites leading sizes such as `8 X 16` as `8x16`."""
    sizes = re.match(rf"(?:[-\d\s]|{TIMES})*\d", text)
    return re.sub(rf"\s*{TIMES}\s*", "x", sizes[0]) + text[sizes.end() :] if sizes else text


def _short_form(template: Template, text: str) -> list[tuple[str, str]]:
    """Pairs the sizes in `8x16x32` with the keys that they stand for."""
    names = template.short_form or [
        name for name, key in template.keys.items() if key in (Key(int), Key(int, exact=True))
    ]
    sizes = text.split("x")
    if len(sizes) != len(names):
        short = f", or sizes as {' x '.join(names)}" if names else ""
        raise BadInput(f"cannot read shape {text!r}: write name=value pairs{short}")
    return list(zip(names, sizes, strict=True))


def value_of(name: str, key: Key, given: Any) -> Any:
    """Converts one value to its key's type and standard spelling, and checks its range. Raises BadInput."""
    # Python refuses to print an integer of thousands of digits.
    text = "inf" if isinstance(given, int) and given.bit_length() > 1024 else str(given).strip()
    _check_length(name, text)
    value: Any
    if key.type is str:
        plain = text.lower().removeprefix("torch.")
        value = _DTYPE_SPELLINGS.get(plain, plain) if name in ("dtype", "out") else text
        if name in ("dtype", "out") and key.choices and value not in key.choices:
            value = "fp8" if re.fullmatch(r"(float|fp?)8(_?e\dm\d\w*)?", plain) else _SHORT_DTYPES.get(plain, value)
        value = next((choice for choice in key.choices if str(choice).lower() == value.lower()), value)
    else:
        value = _parse_number(name, key, text)
    if key.choices and value not in key.choices:
        raise unknown_name(name, text, map(str, key.choices))
    return value


def _parse_number(name: str, key: Key, text: str) -> Any:
    flag = key.type is bool or set(key.choices) == {0, 1}
    try:
        number = float(_BOOLEANS.get(text.lower(), text) if flag else text)
    except ValueError:
        number = math.nan
    if flag and number not in (0, 1):
        raise BadInput(f"{name}={text} is not a flag: give 0 or 1")
    if not math.isfinite(number) or (key.type is int and not number.is_integer()):
        raise BadInput(f"{name}={text} is not valid: give a {'whole ' if key.type is int else ''}number")
    if key.type is int and abs(number) >= _MAX_INTEGER:
        raise BadInput(f"{name}={text} is too large: give a number below 2^53")
    if key.minimum is not None and number < key.minimum:
        raise BadInput(f"{name}={text} is too small: give {key.minimum} or more")
    if key.minimum is None and key.type is int and not key.choices and number < 1:
        raise BadInput(f"{name}={text} is not a size: sizes must be positive")
    return key.type(number)
