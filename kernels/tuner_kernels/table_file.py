"""Reads an exported table. A .py table is parsed, never run."""

import ast
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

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
