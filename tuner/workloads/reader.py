"""Reads a file of shapes, in whichever format its content shows."""

import itertools
import re
from collections.abc import Iterable, Iterator

from tuner.errors import BadInput
from tuner.workloads import cells, columns, delimited, documents, fields, shapes, tunableop
from tuner.workloads.source import Row, Source
from tuner_kernels import Template
from tuner_kernels.registry import TEMPLATES
from tuner_kernels.template import Shape

_ROWS_SAMPLED = 1000
_LOGGED = re.compile(r'\{"kernel": .*"served": "[a-z ]+"\}')
_SHAPE_TEXT = re.compile(r"\s*(\d+\s*[xX\u00d7]\s*\d|(?!sep=)\w+\s*=)")


def read(source: Source, chosen: Template | None) -> Iterator[tuple[Template, Shape, int]]:
    """The chosen template's rows; or with none chosen, those that name a built-in."""
    # A file's word is never taken for a path to import.
    templates = {chosen.name.lower(): chosen} if chosen else TEMPLATES
    rows = iter(_rows(source, list(templates.values())))
    opening = list(itertools.islice(rows, _ROWS_SAMPLED))
    ours, named = {*TEMPLATES, *templates}, {_kernel(row, chosen) for row in opening} - {""}
    # Profilers and benchmarks have a `kernel` column too, for their own kernels' names.
    foreign = chosen and named and opening[0].delimiter and not named & ours
    seen: dict[str, Shape] = {}
    others: list[tuple[int, str]] = []
    for row in itertools.chain(opening, rows):
        name = _kernel(row, chosen)
        if foreign and name not in ours:
            source.remark(row.line, "ignored the kernel column, which names none of our templates")
            name = ""
        if not (name or chosen):
            raise source.error(row.line, "this row names no kernel: give --kernel")
        if (template := templates.get(name) if name else chosen) is None:
            others.append((row.line, name))
            continue
        try:
            found = fields.read(source, template, row, seen)
        except BadInput as error:
            if not is_miss_log(source):
                raise source.error(row.line, error) from error
            source.remark(row.line, f"left out a logged shape that cannot be tuned ({error})")
            continue
        if found:
            yield template, *found

    listed = ", ".join(list(dict.fromkeys(name for _, name in others))[:8])
    reason = f"--kernel is {chosen.name}" if chosen else "only built-in kernels are tuned without --kernel FILE.py:NAME"
    for line, _ in others:
        source.remark(line, f"left out the rows of {listed}, as {reason}")


def is_miss_log(source: Source) -> bool:
    """Nobody wrote such a file or can be asked to mend it, so it is read leniently."""
    return bool(_LOGGED.match(source.text))


def _rows(source: Source, templates: list[Template]) -> Iterable[Row]:
    def known(name: str) -> bool:
        return columns.folded(name) == "shape" or any(columns.key_for(template, name) for template in templates)

    if documents.recognises(source):
        return documents.rows(source)
    if tunableop.recognises(source):
        return tunableop.rows(source)
    lines = enumerate(source.text.split("\n"), 1)
    filled = [(number, text) for number, line in lines if (text := line.partition("#")[0].strip(' \t,;"'))]
    titles = list(itertools.takewhile(lambda line: not _SHAPE_TEXT.match(line[1]), filled))
    listed = all(_SHAPE_TEXT.match(text) for _, text in filled[len(titles) :])
    if (titles or not listed) and (table := delimited.rows(source, known)) is not None:
        return table
    if not titles or len(titles) < len(filled):
        for number, _ in titles:
            source.remark(number, "skipped as a title")
        return [Row(number, shape=text) for number, text in filled[len(titles) :]]
    if len(templates) > 1:
        raise source.error(filled[0][0], "there is no header that names a kernel and its shape keys: give --kernel")
    keys = ", ".join(shapes.accepted(templates[0]))
    raise source.error(filled[0][0], f"there is no header, so the columns could be in any order: name them from {keys}")


def _kernel(row: Row, chosen: Template | None) -> str:
    if not row.shape and chosen and columns.key_for(chosen, "kernel"):
        return ""
    names = (str(value or "") for name, value in row.fields if columns.folded(name) == "kernel")
    return cells.bare(next(names, "")).lower()
