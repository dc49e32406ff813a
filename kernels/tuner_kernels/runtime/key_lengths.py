"""Lets nearby key lengths share one table lookup, since a KV cache that grows has a new length at every step."""

from collections import defaultdict
from collections.abc import Hashable
from typing import Any

from tuner_kernels.common.operands import cdiv
from tuner_kernels.hardware import Hardware
from tuner_kernels.runtime import lookup
from tuner_kernels.runtime.row_index import RowIndex
from tuner_kernels.runtime.symbols import Symbol
from tuner_kernels.template import Shape, Template

_MIN_STEP = 16

# The key lengths of each template's rows on each device model. Plans hold these sets, so they are changed in place.
_row_lengths: dict[tuple[Template, str], set[int]] = defaultdict(set)
_read_from: dict[tuple[Template, str], RowIndex] = {}


def rounded(length: int) -> int:
    """Round a length up to one of four values in each power of two."""
    step = max(1 << length.bit_length() >> 3, _MIN_STEP)
    return -(-length // step) * step


def cache_key(template: Template, shape: Shape, hardware: Hardware) -> Hashable:
    """Return the key of a shape's entry in `lookup.choices`. The shape may hold symbols."""
    if not _grows(shape):
        return (template, id(hardware), *shape.values())
    length, known = shape["sk"], _row_lengths[template, hardware.name]
    if isinstance(length, Symbol):
        group: Any = Symbol(length.program, length.program.call(_group, length, known), _group(length.value, known))
    else:
        group = _group(length, known)
    return (template, id(hardware), *(shape | {"sk": group}).values())


def choice_for(template: Template, shape: Shape, hardware: Hardware) -> lookup.Choice:
    """Return the cached choice for a shape, or make it. It does not count a call."""
    if choice := lookup.choices.get(cache_key(template, shape, hardware)):
        return choice
    with lookup.choices_lock:
        wanted = _shape_to_look_up(template, shape, hardware)
        key, called = cache_key(template, shape, hardware), None if wanted is shape else shape
        return lookup.choose_for_template(template, key, wanted, hardware, called)


def uncached_choice(template: Template, shape: Shape, hardware: Hardware) -> lookup.Choice:
    """Return the choice that a call with this shape would get, and leave none in the cache."""
    with lookup.choices_lock:
        return lookup.choose_for_template(template, None, _shape_to_look_up(template, shape, hardware), hardware)


def _shape_to_look_up(template: Template, shape: Shape, hardware: Hardware) -> Shape:
    """Return the shape itself, or a copy with its key length rounded if no row has that length. Hold `choices_lock`."""
    if not _grows(shape):
        return shape
    index, known = lookup.index_for(template, hardware), _row_lengths[key := (template, hardware.name)]
    if _read_from.get(key) is not index:
        known.clear()
        known.update(row.shape.get("sk", 0) for row in index.rows())
        _read_from[key] = index
    page = shape.get("page") or 1
    return shape if shape["sk"] in known else shape | {"sk": cdiv(rounded(shape["sk"]), page) * page}


def _grows(shape: Shape) -> bool:
    """Return whether a shape has cached keys besides those of its queries."""
    return "sk" in shape and "sq" in shape and shape["sq"] < shape["sk"]


def _group(length: int, known: set[int]) -> int:
    """Return a length's cache key: itself if a row has it, or else its rounded value, negated so as not to collide."""
    return length if length in known else -rounded(length)
