"""Reads a `--shapes` file: detects its format from the content, and turns each row into a kernel, shape and count."""

import contextlib
import itertools
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from tuner.errors import BadInput, unknown_name
from tuner.workloads import (
    cells,
    csv_format,
    dtype_hints,
    json_format,
    miss_log,
    onednn_log,
    other_formats,
    profiler_trace,
    shapes,
    tunableop,
)
from tuner.workloads.input_file import InputFile, LogFile, Pairs, Row
from tuner_kernels import Key, Template
from tuner_kernels.registry import TEMPLATES
from tuner_kernels.template import Shape

_ROWS_SAMPLED = 1000
_HEAD_CHARACTERS = 2**20
_SHAPE_TEXT = re.compile(rf"\s*(\d+\s*{shapes.TIMES}\s*\d|(?!sep=)\w+\s*=)")

_TRANSPOSE_COLUMNS = ("transa", "transb", "transposea", "transposeb")
_PASS_COLUMNS = ("mode", "pass", "direction")
_FORWARD, _BACKWARD = ("fwd", "forward"), ("bwd", "backward")
# The kernels whose backward pass has a template.
_BACKWARD_KERNELS = {"attn": "attn-bwd", "attn-varlen": "attn-varlen-bwd"}
_FORWARD_KERNELS = {backward: forward for forward, backward in _BACKWARD_KERNELS.items()}
_SUMMARY_LABELS = ("total", "totals", "subtotal", "grand total", "sum", "average", "mean", "geomean")
_OFF = ("0", "0.0", "false", "no", "none")


@contextlib.contextmanager
def opened(path: Path) -> Iterator[InputFile]:
    """Yields a shape file. If reading it fails and it has another known format, the error names that format."""
    # A pipe can be read only once.
    log = LogFile(path) if os.path.isfile(os.path.expanduser(path)) else None
    try:
        yield log if log and (profiler_trace.matches(log.text) or onednn_log.matches(log.text)) else InputFile(path)
    except BadInput as error:
        if log and (known := other_formats.describe(log.text)) and not profiler_trace.matches(log.text):
            raise BadInput(f"{path} {known}") from error
        raise


def read(
    file: InputFile, chosen: Template | None, wanted: Sequence[Template] = ()
) -> Iterator[tuple[Template, Shape, int]]:
    """Yields the template, shape and count of each row for `chosen`, or if that is None, for any built-in kernel.

    `wanted` has all the kernels that the file is being read for, whose rows are skipped without a note.
    """
    # A kernel name in a file is only looked up, never imported as FILE.py:NAME.
    templates = {chosen.name.lower(): chosen} if chosen else TEMPLATES
    wanted_names = [each.name.lower() for each in wanted]
    rows = iter(_parse_rows(file, list(wanted or templates.values())))
    first_rows = list(itertools.islice(rows, _ROWS_SAMPLED))
    ours, named = (
        {*TEMPLATES, *templates, *wanted_names},
        {_kernel_name(row, chosen) for row in first_rows} - {""},
    )
    # Profilers and benchmarks also have a `kernel` column, which holds their own kernels' names.
    foreign_names = chosen and named and first_rows[0].delimiter and not named & ours
    cache: dict[str, Shape] = {}
    other_kernels: list[tuple[int, str]] = []
    for row in itertools.chain(first_rows, rows):
        name = _kernel_name(row, chosen)
        if foreign_names and name not in ours:
            file.note(row.line, "ignored the kernel column, which names none of our templates")
            name = ""
        if not (name or chosen):
            raise file.error(row.line, "this row names no kernel: give --kernel")
        name = _kernel_for_pass(name or (chosen.name.lower() if chosen else ""), row)
        if (template := templates.get(name)) is None:
            if name not in wanted_names:
                other_kernels.append((row.line, name))
            continue
        try:
            found = _shape_and_count(file, template, row, cache)
        except BadInput as error:
            if not miss_log.matches(file):
                raise file.error(row.line, error) from error
            file.note(row.line, f"left out a logged shape that cannot be tuned ({error})")
            continue
        if found:
            yield template, *found

    listed = ", ".join(list(dict.fromkeys(name for _, name in other_kernels))[:8])
    reason = "only built-in kernels are tuned without --kernel FILE.py:NAME"
    if chosen:
        reason = f"--kernel is {' and '.join(each.name for each in wanted) or chosen.name}"
    for line, _ in other_kernels:
        file.note(line, f"left out the rows of {listed}, as {reason}")


def _parse_rows(file: InputFile, templates: list[Template]) -> Iterable[Row]:
    """Splits the file into rows, as JSON, TunableOp records, a table with a header, or one `--shape` a line."""

    def is_key(name: str) -> bool:
        return cells.normalize_name(name) == "shape" or any(cells.key_for(template, name) for template in templates)

    if profiler_trace.matches(file.text[:_HEAD_CHARACTERS]):
        return profiler_trace.rows(file)
    if onednn_log.matches(file.text):
        return onednn_log.rows(file)
    if miss_log.matches(file):
        miss_log.drop_unfinished_records(file)
        return json_format.rows(file)
    if json_format.matches(file):
        return json_format.rows(file)
    if tunableop.matches(file):
        return tunableop.rows(file)
    lines = enumerate(file.text.split("\n"), 1)
    filled = [(number, text) for number, line in lines if (text := line.partition("#")[0].strip(' \t,;"'))]
    titles = list(itertools.takewhile(lambda line: not _SHAPE_TEXT.match(line[1]), filled))
    one_shape_a_line = all(_SHAPE_TEXT.match(text) for _, text in filled[len(titles) :])
    if (titles or not one_shape_a_line) and (table := csv_format.rows(file, is_key)) is not None:
        return table
    if not titles or len(titles) < len(filled):
        for number, _ in titles:
            file.note(number, "skipped as a title")
        return [Row(number, shape=text) for number, text in filled[len(titles) :]]
    if len(templates) > 1:
        raise file.error(filled[0][0], "there is no header that names a kernel and its shape keys: give --kernel")
    keys = ", ".join(shapes.accepted(templates[0]))
    raise file.error(filled[0][0], f"there is no header, so the columns could be in any order: name them from {keys}")


def _kernel_name(row: Row, chosen: Template | None) -> str:
    """Returns the row's `kernel` field in lower case, or "" if it has none or `kernel` is one of the shape's keys."""
    if not row.shape and chosen and cells.key_for(chosen, "kernel"):
        return ""
    names = (str(value or "") for name, value in row.fields if cells.normalize_name(name) == "kernel")
    return cells.unquote(next(names, "")).lower()


def _kernel_for_pass(name: str, row: Row) -> str:
    """Returns a kernel's name, or that of its forward or backward counterpart if a column such as MODE says so."""
    if name not in _BACKWARD_KERNELS and name not in _FORWARD_KERNELS:
        return name
    words = {_word(value) for column, value in row.fields if cells.normalize_name(column) in _PASS_COLUMNS}
    if words.intersection(_BACKWARD):
        return _BACKWARD_KERNELS.get(name, name)
    return _FORWARD_KERNELS.get(name, name) if words.intersection(_FORWARD) else name


def _word(value: Any) -> str:
    return cells.unquote(str(value)).lower()


def _shape_and_count(
    file: InputFile, template: Template, row: Row, cache: dict[str, Shape]
) -> tuple[Shape, int] | None:
    """Interprets one row. Returns None, and adds a note, for a row that is left out."""
    if row.delimiter and _is_summary(template, row):
        file.note(row.line, "skipped as a summary of other rows")
        return None
    pairs = shapes.pairs(template, row.shape) if isinstance(row.shape, str) else row.shape
    given = [(name, value) for name, value in pairs if not cells.is_blank(value)]
    counts, ignored = set(), []
    for name, value in row.fields:
        if cells.is_blank(value):
            continue
        if cells.key_for(template, name):
            given.append((name, value))
            continue
        column, word = cells.normalize_name(name), _word(value)
        if column in cells.COUNT_COLUMNS:
            counts.add(shapes.value_of(name, Key(int), cells.normalize_value(name, Key(int), value, row.delimiter)))
        elif column in _PASS_COLUMNS and word in _FORWARD + _BACKWARD:
            if word in _BACKWARD and template.name not in _FORWARD_KERNELS:
                file.note(row.line, f"left out, as {template.name} has no template for its backward pass")
                return None
        elif column in _TRANSPOSE_COLUMNS and "layout" in template.shape:
            raise BadInput(f"{name} means one thing to BLAS and another to torch: replace it with a layout column")
        elif column == "shape" and not row.shape and not _has_size_columns(template, row):
            # Beside size columns, a `shape` column is only a label.
            given += shapes.pairs(template, str(value))
        elif not (column == "kernel" or cells.is_ignorable(name) or (column == "bpreshuffle" and word in _OFF)):
            ignored.append(name)
    if len(counts) > 1:
        raise BadInput("there are two counts, and they differ: keep one")
    if ignored:
        file.note(row.line, f"ignored {', '.join(ignored)}, which {template.name} has no shape key for")
    # A trace repeats a few shapes many times, so each is completed only once.
    if (text := f"{template.name}{given}") not in cache:
        cache[text] = _complete(template, given, row.delimiter)
    if mismatch_note := dtype_hints.mismatch_note(template, cache[text], given, file.path.name, row.fields):
        file.note(row.line, mismatch_note)
    return cache[text], counts.pop() if counts else 1


def _is_summary(template: Template, row: Row) -> bool:
    """Returns whether a table row's first cell labels it as a total or an average."""
    name, value = row.fields[0]
    if value.lower().rstrip(":") not in _SUMMARY_LABELS:
        return False
    key = cells.key_for(template, name)
    return key is None or shapes.accepted(template)[key].type is not str


def _has_size_columns(template: Template, row: Row) -> bool:
    keys = shapes.accepted(template)
    named = (keys[key] for name, _ in row.fields if (key := cells.key_for(template, name)))
    return any(key.default is None and key.type is int for key in named)


def _complete(template: Template, given: Pairs, delimiter: str) -> Shape:
    """Builds a full shape from a row's column names and raw values."""
    keys = shapes.accepted(template)
    values: dict[str, Any] = {}
    columns: dict[str, str] = {}
    for name, value in given:
        if (key := cells.key_for(template, name)) is None:
            raise unknown_name(f"{template.name} shape key", name, keys)
        value = _from_other_tool(name, keys[key], cells.normalize_value(name, keys[key], value, delimiter))
        value = shapes.value_of(key, keys[key], value)
        if values.setdefault(key, value) != value:
            raise BadInput(f"{columns[key]} and {name} both give {key}, as {values[key]} and {value}: keep one")
        columns[key] = name
    # aiter's a8w8 kernels have a scale for each token and each channel.
    aiter_a8w8 = cells.normalize_name(columns.get("dtype", "")) == "qdtypew" and values["dtype"] in ("fp8", "int8")
    if aiter_a8w8 and "scales" in keys:
        values.setdefault("scales", "row")
    return shapes.complete(template, values)


def _from_other_tool(name: str, key: Key, value: Any) -> Any:
    """Converts the values of columns that other tools define differently."""
    # aiter's scaleAB is a flag.
    if cells.normalize_name(name) == "scaleab":
        flag = shapes.value_of(name, Key(bool), cells.normalize_value(name, Key(bool), value, ""))
        return "tensor" if flag else "none"
    # tritonbench's Bias is a length.
    if cells.normalize_name(name) == "bias" and set(key.choices) == {0, 1} and cells.is_number(str(value)):
        return min(shapes.value_of(name, Key(int, minimum=0), value), 1)
    return value
