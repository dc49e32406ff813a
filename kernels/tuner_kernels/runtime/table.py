"""Reads the tables that `tuner export` writes, and keeps those that this process uses.

From lowest to highest precedence, they are the shipped tables, those in $TUNER_TABLES, and those given to `use_table`.
"""

import ast
import functools
import json
import os
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import triton

from tuner_kernels.template import Config, Shape

FORMAT = 1
SHIPPED = Path(__file__).parents[1] / "shipped"


@dataclass(frozen=True)
class Row:
    """The tuned config of one kernel, for one shape on one device model."""

    kernel: str
    device: str
    shape: Shape
    sample: Shape  # the keys that only shaped the search's inputs
    config: Config  # the knobs that reach Triton
    host: Config  # the knobs that only the launcher reads
    us: float | None
    gain: float | None  # the speed-up over the default config
    # The size keys along which export checked the config on nearby shapes, and it passed. None if it was not checked.
    near: tuple[str, ...] | None

    @property
    def knobs(self) -> Config:
        """Return the whole config, host knobs included."""
        return self.config | self.host


@dataclass(frozen=True, eq=False)
class Table:
    """The contents of one table file."""

    path: Path
    # By (kernel, device): the versions that the rows were measured with, and the rules for omitted shape keys.
    setups: dict[tuple[str, str], dict[str, Any]]
    rows: list[Row]


def read(path: Path) -> Table:
    """Read a .json or .py table. A .py table is parsed, and never run."""
    content = path.read_bytes()
    try:
        table = json.loads(content) if path.suffix.lower() == ".json" else _parse_python(content)
        version = table["format"]
        if version <= FORMAT:
            rows = list(map(_parse_row, table["rows"]))
            setups = {(setup["kernel"], setup["device"]): _parse_setup(setup) for setup in table["setups"]}
            if missing := {(row.kernel, row.device) for row in rows} - setups.keys():
                raise ValueError(f"it has no setup for {' on '.join(missing.pop())}")
            return Table(path, setups, rows)
    except (KeyError, SyntaxError, TypeError, ValueError) as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else error
        raise ValueError(f"{path} is not a table from `tuner export` ({cause}): export it again") from error
    raise ValueError(f"{path} has table format {version}, and this release reads up to {FORMAT}: upgrade triton-tuner")


def _parse_setup(setup: dict[str, Any]) -> dict[str, Any]:
    versions = {name: str(setup[name]) for name in ("template", "triton", "driver")}
    return versions | {"timer": setup.get("timer")} | {name: dict(setup[name]) for name in ("defaults", "same_as")}


def _parse_row(row: dict[str, Any]) -> Row:
    parts = [dict(part) for part in (row["shape"], row.get("sample", {}), row["config"], row["host"])]
    # Fail when the table is loaded, and not later in the middle of serving.
    if not all(isinstance(value, int | float | str | None) for part in parts for value in part.values()):
        raise ValueError(f"the row for {row['shape']} has a value that is no number or name")
    us, gain = (row.get(name) and float(row[name]) for name in ("us", "gain"))
    near = None if row.get("near") is None else tuple(row["near"])
    shape, sample, config, host = parts
    return Row(row["kernel"], row["device"], shape, sample, config, host, us, gain, near)


def _parse_python(source: bytes) -> dict[str, Any]:
    """Return a .py table's FORMAT, SETUPS and ROWS in the form of a .json table."""
    constants = {}
    for statement in ast.parse(source).body:
        match statement:
            case ast.Assign(targets=[ast.Name(id="FORMAT" | "SETUPS" | "ROWS" as name)], value=value):
                constants[name.lower()] = ast.literal_eval(_ConfigsAsDicts().visit(value))
    return constants


class _ConfigsAsDicts(ast.NodeTransformer):
    """Rewrites each `triton.Config({...}, option=...)` as one dict literal."""

    def visit_Call(self, node: ast.Call) -> ast.AST:
        """Return the dict for a call, which must be of `triton.Config`."""
        if ast.unparse(node.func) != "triton.Config" or len(node.args) != 1 or not isinstance(node.args[0], ast.Dict):
            raise ValueError(f"line {node.lineno} is not a literal triton.Config")
        names = [ast.Constant(option.arg) for option in node.keywords]
        return ast.Dict([*node.args[0].keys, *names], [*node.args[0].values, *(o.value for o in node.keywords)])


_added: dict[Path, Table] = {}
_aliases: dict[str, str] = {}
_warned: set[tuple[Table, str]] = set()


def add(path: str | os.PathLike[str], aliases: Mapping[str, str]) -> None:
    """Load a table, give it the highest precedence, and record the device aliases."""
    table = read(Path(path).expanduser().resolve())
    _added.pop(table.path, None)
    _added[table.path] = table
    _aliases.update(aliases)


def rows_for(kernel: str, device: str, version: str | None) -> Iterator[tuple[Table, list[Row]]]:
    """Yield each table with its rows for this kernel and device, from lowest to highest precedence.

    It warns of rows that were measured with another Triton, or another `version` of the template if that is given.
    """
    layers = [*_layers(kernel, device)]
    current = {"triton": triton.__version__} | ({"template": version} if version else {})
    for index, (table, setup, rows) in enumerate(layers):
        changes = [f"{name} {setup[name]}, not {current[name]}" for name in current if setup[name] != current[name]]
        # Shipped rows get no warning: the defaults that would replace them are just as unchecked on this version.
        if changes and table not in _shipped_tables():
            # Nor does a table whose rows are all overridden, as they are once the user has followed the advice.
            overridden = {frozenset(row.shape.items()) for *_, later in layers[index + 1 :] for row in later}
            if any(frozenset(row.shape.items()) not in overridden for row in rows):
                message = (
                    f"was measured with {' and '.join(changes)}. Its configs are used unchecked: run "
                    f"`tuner verify {table.path} --retune` and `tuner export --out table.json`, and set "
                    "TUNER_TABLES=table.json."
                )
                warn_once(table, "version", message)
        yield table, rows


def alias_of(device: str) -> str:
    """Return the device model whose rows this one may use, which is itself if it has no alias."""
    return (_aliases_from_environment() | _aliases).get(device, device)


def warn_once(table: Table, cause: str, message: str) -> None:
    """Warn about a table, at most once for each cause."""
    if (table, cause) not in _warned:
        _warned.add((table, cause))
        warnings.warn(f"The table {table.path} {message}", stacklevel=2)


def forget() -> None:
    """Drop all tables, aliases and warnings, as if the process had just started."""
    for state in (_added, _aliases, _warned):
        state.clear()
    for cached in (_shipped_tables, _tables_from_environment):
        cached.cache_clear()


def _layers(kernel: str, device: str) -> Iterator[tuple[Table, Mapping[str, Any], list[Row]]]:
    """Yield (table, setup, rows) in rising precedence. Within a table, the device's own rows override its alias's."""
    alias = alias_of(device)
    for table in (*_shipped_tables(), *_tables_from_environment(), *_added.values()):
        models = sorted({model for _, model in table.setups})
        if models and device not in models and alias not in models and table not in _shipped_tables():
            message = (
                f"is for {' and '.join(models)}, and this device is {device}, so it is not used. Run "
                f'`tuner search` here, or if they are alike set TUNER_ALIASES="{device}={models[0]}".'
            )
            warn_once(table, "device", message)
        for model in dict.fromkeys((alias, device)):
            if setup := table.setups.get((kernel, model)):
                yield table, setup, [row for row in table.rows if (row.kernel, row.device) == (kernel, model)]


def _aliases_from_environment() -> dict[str, str]:
    pairs = [entry.partition("=") for entry in os.environ.get("TUNER_ALIASES", "").split(";") if entry.strip()]
    if not all(device.strip() and alias.strip() for device, _, alias in pairs):
        raise ValueError("TUNER_ALIASES cannot be read: write THIS DEVICE=THE TABLE'S DEVICE, with ; between pairs")
    return {device.strip(): alias.strip() for device, _, alias in pairs}


@functools.cache
def _shipped_tables() -> list[Table]:
    return [read(path) for path in sorted(SHIPPED.glob("*.json"))]


@functools.cache
def _tables_from_environment() -> list[Table]:
    # As in $PATH, the first entry wins, so it comes last here.
    paths = [path for path in os.environ.get("TUNER_TABLES", "").split(os.pathsep) if path]
    try:
        return [read(Path(path).expanduser()) for path in reversed(paths)]
    except (OSError, ValueError) as error:
        raise ValueError(f"TUNER_TABLES names a table that cannot be read: {error}") from error
