"""The tables in use, and which of their rows are for this device."""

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


@dataclass(frozen=True)
class Row:
    kernel: str
    device: str
    shape: Shape
    sample: Shape
    config: Config
    host: Config
    us: float | None
    gain: float | None
    # The keys along which the config was checked on other shapes and passed. None if it was not checked.
    near: tuple[str, ...] | None

    @property
    def knobs(self) -> Config:
        return self.config | self.host


@dataclass(frozen=True, eq=False)
class Table:
    path: Path
    setups: dict[tuple[str, str], dict[str, Any]]  # by kernel and device
    rows: list[Row]


class _ConfigsAsDicts(ast.NodeTransformer):
    def visit_Call(self, node: ast.Call) -> ast.AST:
        if ast.unparse(node.func) != "triton.Config" or len(node.args) != 1 or not isinstance(node.args[0], ast.Dict):
            raise ValueError(f"line {node.lineno} is not a literal triton.Config")
        names = [ast.Constant(option.arg) for option in node.keywords]
        return ast.Dict([*node.args[0].keys, *names], [*node.args[0].values, *(o.value for o in node.keywords)])


def read(path: Path) -> Table:
    content = path.read_bytes()
    try:
        table = json.loads(content) if path.suffix.lower() == ".json" else _constants(content)
        version = table["format"]
        if version <= FORMAT:
            rows = list(map(_row, table["rows"]))
            setups = {(setup["kernel"], setup["device"]): _setup(setup) for setup in table["setups"]}
            if lone := {(row.kernel, row.device) for row in rows} - setups.keys():
                raise ValueError(f"it has no setup for {' on '.join(lone.pop())}")
            return Table(path, setups, rows)
    except (KeyError, SyntaxError, TypeError, ValueError) as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else error
        raise ValueError(f"{path} is not a table from `tuner export` ({cause}): export it again") from error
    raise ValueError(f"{path} has table format {version}, and this release reads up to {FORMAT}: upgrade triton-tuner")


def _setup(setup: dict[str, Any]) -> dict[str, Any]:
    versions = {name: str(setup[name]) for name in ("template", "triton", "driver")}
    return versions | {"timer": setup.get("timer")} | {name: dict(setup[name]) for name in ("defaults", "same_as")}


def _row(row: dict[str, Any]) -> Row:
    parts = [dict(part) for part in (row["shape"], row.get("sample", {}), row["config"], row["host"])]
    # Found now, and not in the middle of serving.
    if not all(isinstance(value, int | float | str | None) for part in parts for value in part.values()):
        raise ValueError(f"the row for {row['shape']} has a value that is no number or name")
    us, gain = (row.get(name) and float(row[name]) for name in ("us", "gain"))
    near = None if row.get("near") is None else tuple(row["near"])
    shape, sample, config, host = parts
    return Row(row["kernel"], row["device"], shape, sample, config, host, us, gain, near)


def _constants(source: bytes) -> dict[str, Any]:
    constants = {}
    for statement in ast.parse(source).body:
        match statement:
            case ast.Assign(targets=[ast.Name(id="FORMAT" | "SETUPS" | "ROWS" as name)], value=value):
                constants[name.lower()] = ast.literal_eval(_ConfigsAsDicts().visit(value))
    return constants


SHIPPED = Path(__file__).parents[1] / "shipped"

_used: dict[Path, Table] = {}
_aliases: dict[str, str] = {}
_warned: set[tuple[Table, str]] = set()


def add(path: str | os.PathLike[str], aliases: Mapping[str, str]) -> None:
    table = read(Path(path).expanduser().resolve())
    _used.pop(table.path, None)
    _used[table.path] = table
    _aliases.update(aliases)


def rows_for(kernel: str, device: str, version: str | None) -> Iterator[tuple[Table, list[Row]]]:
    """Yield each table's rows, later ones overriding earlier. `version` is the template's, where that is known."""
    layers = [*_layers(kernel, device)]
    now = {"triton": triton.__version__} | ({"template": version} if version else {})
    for index, (table, setup, rows) in enumerate(layers):
        changes = [f"{name} {setup[name]}, not {now[name]}" for name in now if setup[name] != now[name]]
        # Shipped rows of another version are no less checked than the defaults that would run in their place.
        if changes and table not in _shipped():
            # Once the advice below has been followed, none of its rows is left to warn of.
            above = {frozenset(row.shape.items()) for *_, later in layers[index + 1 :] for row in later}
            if any(frozenset(row.shape.items()) not in above for row in rows):
                warn_once(
                    table, "version", f"was measured with {' and '.join(changes)}. Its configs are used unchecked: run "
                    f"`tuner verify {table.path} --retune` and `tuner export --out table.json`, and set "
                    "TUNER_TABLES=table.json.",
                )  # fmt: skip
        yield table, rows


def _layers(kernel: str, device: str) -> Iterator[tuple[Table, Mapping[str, Any], list[Row]]]:
    alias = alias_of(device)
    for table in (*_shipped(), *_from_environment(), *_used.values()):
        models = {model for _, model in table.setups}
        if not models & {device, alias} and table not in _shipped():
            _warn_of_device(table, device, sorted(models))
        for model in dict.fromkeys((alias, device)):
            if setup := table.setups.get((kernel, model)):
                yield table, setup, [row for row in table.rows if (row.kernel, row.device) == (kernel, model)]


def alias_of(device: str) -> str:
    return (_aliases_from_environment() | _aliases).get(device, device)


def warn_once(table: Table, cause: str, message: str) -> None:
    if (table, cause) not in _warned:
        _warned.add((table, cause))
        warnings.warn(f"The table {table.path} {message}", stacklevel=2)


def forget() -> None:
    """Back to how the process started."""
    for held in (_used, _aliases, _warned):
        held.clear()
    for cached in (_shipped, _from_environment):
        cached.cache_clear()


def _warn_of_device(table: Table, device: str, models: list[str]) -> None:
    if models:
        warn_once(
            table, "device", f"is for {' and '.join(models)}, and this device is {device}, so it is not used. Run "
            f'`tuner search` here, or if they are alike set TUNER_ALIASES="{device}={models[0]}".',
        )  # fmt: skip


def _aliases_from_environment() -> dict[str, str]:
    pairs = [entry.partition("=") for entry in os.environ.get("TUNER_ALIASES", "").split(";") if entry.strip()]
    if not all(here.strip() and there.strip() for here, _, there in pairs):
        raise ValueError("TUNER_ALIASES cannot be read: write THIS DEVICE=THE TABLE'S DEVICE, with ; between pairs")
    return {here.strip(): there.strip() for here, _, there in pairs}


@functools.cache
def _shipped() -> list[Table]:
    return [read(path) for path in sorted(SHIPPED.glob("*.json"))]


@functools.cache
def _from_environment() -> list[Table]:
    # As in $PATH, the first entry wins, so it is laid on last.
    paths = [path for path in os.environ.get("TUNER_TABLES", "").split(os.pathsep) if path]
    try:
        return [read(Path(path).expanduser()) for path in reversed(paths)]
    except (OSError, ValueError) as error:
        raise ValueError(f"TUNER_TABLES names a table that cannot be read: {error}") from error
