"""Reads and writes a baseline: a JSON file of screenings, with one config on each line so that it diffs well."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tuner.errors import BadInput
from tuner.files import read_text, write_atomically
from tuner.screen import OTHER_KERNELS
from tuner_db import canonical, format_kv

_FORMAT_KEY, _FORMAT = "screen_baseline", 1
_MAX_BYTES = 16 * 2**20
_NONE = type(None)
_ENTRY_TYPES = {"kernel": str, "shape": dict, "target": str, "compiler": str, "default": dict, "configs": list}
_ROW_TYPES = {
    "config": dict,
    "shared": (int, _NONE),
    "regs": (int, _NONE),
    "spills": (int, _NONE),
    "matrix_unit": (bool, _NONE),
    "block_loads": (bool, _NONE),
    "error": (str, _NONE),
}
_KERNEL_TYPES = {"spills": int, "matrix_unit": bool, "block_loads": (bool, _NONE)}


@dataclass(frozen=True)
class Entry:
    """The screening of one kernel and shape for one target."""

    kernel: str  # a built-in's name, or FILE.py:NAME with a path from the baseline's folder
    shape: dict[str, Any]
    target: str
    compiler: str
    default: dict[str, Any]  # the template's default config
    configs: list[dict[str, Any]]  # as `screen --json` prints them, with "other_kernels" if there are any

    @property
    def title(self) -> str:
        """The entry's name in messages."""
        return f"{self.kernel} {format_kv(self.shape)} for {self.target}"


def stored_kernel(kernel: str, baseline: Path) -> str:
    """Returns a --kernel as the baseline names it, which is the same in every checkout and working directory."""
    file, colon, name = kernel.rpartition(":")
    if not colon:
        return kernel.lower()
    return f"{os.path.relpath(Path(file).expanduser().resolve(), baseline.resolve().parent)}:{name}"


def kernel_spec(entry: Entry, baseline: Path) -> str:
    """Returns an entry's kernel as --kernel takes it."""
    return str(baseline.resolve().parent / entry.kernel) if ":" in entry.kernel else entry.kernel


def read(path: Path) -> list[Entry]:
    """Returns a baseline's entries, of which an empty file has none. Raises BadInput if it is not a baseline."""
    if not (text := read_text(path, "JSON", _MAX_BYTES, "keep fewer configs")).strip():
        return []
    try:
        content = json.loads(text)
        _check_fields(content, {_FORMAT_KEY: int, "screenings": list}, "the file")
        if content[_FORMAT_KEY] != _FORMAT:
            raise BadInput(f"{path} has format {content[_FORMAT_KEY]}, and this tuner reads {_FORMAT}: upgrade it")
        return [_entry(each, f"screening {number}") for number, each in enumerate(content["screenings"], 1)]
    except (ValueError, RecursionError) as error:
        raise BadInput(f"{path} is not a baseline that `tuner screen` wrote ({error}): name another file") from error


def write(path: Path, entries: list[Entry]) -> None:
    """Replaces a baseline. The same entries give the same bytes, in whatever order they come."""
    blocks = []
    for entry in sorted(entries, key=lambda entry: (entry.kernel, canonical(entry.shape), entry.target)):
        head = "".join(f'    "{name}": {json.dumps(getattr(entry, name))},\n' for name in list(_ENTRY_TYPES)[:-1])
        rows = ",\n".join(sorted(f"      {json.dumps(row)}" for row in entry.configs))
        blocks.append(f'  {{\n{head}    "configs": [\n{rows}\n    ]\n  }}')
    screenings = ",\n".join(blocks)
    text = f'{{"{_FORMAT_KEY}": {_FORMAT}, "screenings": [\n{screenings}\n]}}\n'
    if len(text) > _MAX_BYTES:
        raise BadInput(f"{path} would be over the limit of {_MAX_BYTES // 2**20} MiB: keep fewer configs with --trials")
    write_atomically(path, text)


def _entry(fields: Any, where: str) -> Entry:
    _check_fields(fields, _ENTRY_TYPES, where)
    for number, row in enumerate(fields["configs"], 1):
        _check_fields(row, _ROW_TYPES, f"config {number} of {where}")
        if not row["error"] and None in (row["spills"], row["matrix_unit"]):
            raise ValueError(f"config {number} of {where} has neither results nor an error")
        if not isinstance(others := row.get(OTHER_KERNELS, {}), dict):
            raise ValueError(f"config {number} of {where} has no valid {OTHER_KERNELS!r}")
        for name, usage in others.items():
            _check_fields(usage, _KERNEL_TYPES, f"kernel {name!r} in config {number} of {where}")
    return Entry(**{name: fields[name] for name in _ENTRY_TYPES})


def _check_fields(fields: Any, types: dict[str, Any], where: str) -> None:
    for name, kind in types.items():
        if not (isinstance(fields, dict) and name in fields and isinstance(fields[name], kind)):
            raise ValueError(f"{where} has no valid {name!r}")
        if kind is dict and any(isinstance(value, dict | list) for value in fields[name].values()):
            raise ValueError(f"the {name!r} of {where} has a list or an object where a value belongs")
