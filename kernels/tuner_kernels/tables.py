"""The tables that the ops take their configs from."""

import functools
import os
from pathlib import Path
from typing import Any

from tuner_kernels.hardware import Hardware
from tuner_kernels.table_file import read_rows
from tuner_kernels.template import Config, Shape, Template
from tuner_kernels.vendors import grf

Row = dict[str, Any]
Index = dict[tuple[str, frozenset[Any]], Config]

_CHOICES_KEPT = 4096

_used: dict[Path, list[Row]] = {}


def use_table(path: str | os.PathLike[str]) -> None:
    """Run the ops from this table. It overrides $TUNER_TABLES and earlier calls, row by row."""
    file = Path(path).expanduser().resolve()
    rows = read_rows(file)
    _used.pop(file, None)
    _used[file] = rows
    _index.cache_clear()
    _choose.cache_clear()


def config_for(template: Template, shape: Shape, hardware: Hardware) -> Config:
    """The pinned config for exactly this shape and device model, or else the template's default."""
    return _choose(template, tuple(shape.items()), hardware)


@functools.lru_cache(_CHOICES_KEPT)
def _choose(template: Template, items: tuple[tuple[str, Any], ...], hardware: Hardware) -> Config:
    shape = dict(items)
    default = template.default_for(shape, hardware)
    config = default | grf.stored(_index(template).get((hardware.name, frozenset(items)), {}), hardware)
    return config if config.keys() == default.keys() and template.allows(config, shape, hardware) else default


@functools.cache
def _index(template: Template) -> Index:
    # A row from before a key was added means that key's default.
    defaults = {name: key.default for name, key in template.keys.items() if key.default is not None and not key.sample}
    return {
        (row["device"], frozenset((defaults | row["shape"]).items())): row["config"]
        for rows in (*_from_environment(), *_used.values())
        for row in rows
        if row["kernel"] == template.name
    }


@functools.cache
def _from_environment() -> list[list[Row]]:
    # As in $PATH, the first entry wins, so it is laid on last.
    paths = [path for path in os.environ.get("TUNER_TABLES", "").split(os.pathsep) if path]
    return [read_rows(Path(path).expanduser()) for path in reversed(paths)]
