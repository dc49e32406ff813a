"""Turns a row of any format into a shape and a count."""

from typing import Any

from tuner.errors import BadInput, unknown_name
from tuner.workloads import cells, columns, shapes
from tuner.workloads.source import Pairs, Row, Source
from tuner_kernels import Key, Template
from tuner_kernels.template import Shape

_TRANSPOSES = ("transa", "transb", "transposea", "transposeb")
_PASSES = ("mode", "pass", "direction")
_FORWARD, _BACKWARD = ("fwd", "forward"), ("bwd", "backward")
_SUMMARIES = ("total", "totals", "subtotal", "grand total", "sum", "average", "mean", "geomean")
_OFF = ("0", "0.0", "false", "no", "none")


def read(source: Source, template: Template, row: Row, seen: dict[str, Shape]) -> tuple[Shape, int] | None:
    """None for a row that is left out, with a remark."""
    if row.delimiter and _is_summary(template, row):
        source.remark(row.line, "skipped as a summary of other rows")
        return None
    pairs = shapes.pairs(template, row.shape) if isinstance(row.shape, str) else row.shape
    given = [(name, value) for name, value in pairs if not cells.is_blank(value)]
    counts, ignored = set(), []
    for name, value in row.fields:
        if cells.is_blank(value):
            continue
        if columns.key_for(template, name):
            given.append((name, value))
            continue
        column, word = columns.folded(name), str(value).strip().lower()
        if column in columns.COUNTS:
            counts.add(shapes.value_of(name, Key(int), cells.plain(name, Key(int), value, row.delimiter)))
        elif column in _PASSES and word in _FORWARD + _BACKWARD:
            if word in _BACKWARD:
                source.remark(row.line, "left out, as only forward passes are tuned")
                return None
        elif column in _TRANSPOSES and "layout" in template.shape:
            raise BadInput(f"{name} means one thing to BLAS and another to torch: replace it with a layout column")
        elif column == "shape" and not row.shape and _is_shape(template, row):
            given += shapes.pairs(template, str(value))
        elif not (column == "kernel" or columns.is_harmless(name) or (column == "bpreshuffle" and word in _OFF)):
            ignored.append(name)
    if len(counts) > 1:
        raise BadInput("there are two counts, and they differ: keep one")
    if ignored:
        source.remark(row.line, f"ignored {', '.join(ignored)}, which {template.name} has no shape key for")
    # A trace repeats a few shapes many times over.
    if (text := f"{template.name}{given}") not in seen:
        seen[text] = _completed(template, given, row.delimiter)
    return seen[text], counts.pop() if counts else 1


def _is_summary(template: Template, row: Row) -> bool:
    """A spreadsheet says so in the first cell."""
    name, value = row.fields[0]
    if value.lower().rstrip(":") not in _SUMMARIES:
        return False
    key = columns.key_for(template, name)
    return key is None or shapes.accepted(template)[key].type is not str


def _is_shape(template: Template, row: Row) -> bool:
    """Whether a field called `shape` is the shape, and not a label beside the sizes."""
    keys = shapes.accepted(template)
    named = (keys[key] for name, _ in row.fields if (key := columns.key_for(template, name)))
    return not any(key.default is None and key.type is int for key in named)


def _completed(template: Template, given: Pairs, delimiter: str) -> Shape:
    keys = shapes.accepted(template)
    values: dict[str, Any] = {}
    names: dict[str, str] = {}
    for name, value in given:
        if (key := columns.key_for(template, name)) is None:
            raise unknown_name(f"{template.name} shape key", name, keys)
        value = _translated(name, keys[key], cells.plain(name, keys[key], value, delimiter))
        value = shapes.value_of(key, keys[key], value)
        if values.setdefault(key, value) != value:
            raise BadInput(f"{names[key]} and {name} both give {key}, as {values[key]} and {value}: keep one")
        names[key] = name
    # aiter's a8w8 kernels scale each token and each channel.
    quantised = columns.folded(names.get("dtype", "")) == "qdtypew" and values["dtype"] in ("fp8", "int8")
    if quantised and "scales" in keys:
        values.setdefault("scales", "row")
    return shapes.complete(template, values)


def _translated(name: str, key: Key, value: Any) -> Any:
    """Other tools' values, as ours."""
    if columns.folded(name) == "scaleab":
        return "tensor" if shapes.value_of(name, Key(bool), cells.plain(name, Key(bool), value, "")) else "none"
    # tritonbench gives a bias's length.
    if columns.folded(name) == "bias" and set(key.choices) == {0, 1} and cells.is_number(str(value)):
        return min(shapes.value_of(name, Key(int, minimum=0), value), 1)
    return value
