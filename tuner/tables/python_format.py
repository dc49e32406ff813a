"""Writes a table as a Python module."""

from typing import Any

from tuner.results import INTERPRETER_NOTE
from tuner_reports.codegen import literal, triton_config

_HEADER = '''\
"""Pinned Triton configs, written by `tuner export`. Export again to change them.

`us` is the measured time in microseconds, and `gain` the default config's time over it.
`host` holds the knobs that the launcher reads and the kernel does not declare.
`near` lists the sizes along which the config was checked on other shapes.
"""

import triton
'''

_FUNCTIONS = '''
_INDEX = {}

def configs(kernel, device=None):
    """The kernel's distinct configs, for @triton.autotune. `device` may be left out if the table has only one."""
    found = []
    for row in _rows(kernel, device):
        if row["config"].all_kwargs() not in [config.all_kwargs() for config in found]:
            found.append(row["config"])
    if not found:
        known = sorted({(row["kernel"], row["device"]) for row in ROWS})
        raise KeyError(f"no configs for kernel {kernel!r} on device {device!r}: the table has {known}")
    return found


def lookup(kernel, device, /, **shape):
    """The config pinned for exactly this shape, or None. Keys that have a default may be left out."""
    if (kernel, device) not in _INDEX:
        if not (rows := _rows(kernel, device)):
            return None
        setup = next(s for s in SETUPS if (s["kernel"], s["device"]) == (kernel, rows[0]["device"]))
        by_shape = {frozenset((setup["defaults"] | row["shape"]).items()): row["config"] for row in rows}
        _INDEX[kernel, device] = setup, set(setup["same_as"].values()) - rows[0]["shape"].keys(), by_shape
    setup, shorthands, by_shape = _INDEX[kernel, device]
    given = setup["defaults"] | {name: _spelled(name, value) for name, value in shape.items()}
    for name, other in setup["same_as"].items():
        if other in given:
            given.setdefault(name, given[other])
    return by_shape.get(frozenset(item for item in given.items() if item[0] not in shorthands))


def _rows(kernel, device):
    rows = [row for row in ROWS if row["kernel"] == kernel and device in (None, row["device"])]
    devices = sorted({row["device"] for row in rows})
    if len(devices) > 1:
        raise ValueError(f"the table has {kernel!r} for several devices: name one of {devices}")
    return rows


def _spelled(name, value):
    if name not in ("dtype", "out"):
        return value
    text = str(value).lower().removeprefix("torch.")
    return {"bfloat16": "bf16", "float16": "fp16", "half": "fp16", "float32": "fp32", "float": "fp32"}.get(text, text)
'''


def render(table: dict[str, Any]) -> str:
    """Return the source of a module that holds the table, and imports only Triton."""
    interpreted = any(row["timing"] == "interpreter" for row in table["rows"])
    lines = [
        _HEADER,
        *([f"# {INTERPRETER_NOTE}"] if interpreted else []),
        f"FORMAT = {table['format']}",
        "",
        "SETUPS = [",
        *(f"    {literal(setup)}," for setup in table["setups"]),
        "]",
        "",
        "ROWS = [",
        *(f"    {_row(row)}," for row in table["rows"]),
        "]",
    ]
    return "\n".join(lines) + "\n" + _FUNCTIONS


def _row(row: dict[str, Any]) -> str:
    fields = (
        f"{name!r}: {triton_config(value) if name == 'config' else literal(value)}" for name, value in row.items()
    )
    return "{" + ", ".join(fields) + "}"
