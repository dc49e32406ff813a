"""Reads an exported table. A .py table is parsed, never run."""

import ast
import json
from pathlib import Path
from typing import Any

FORMAT = 1


class _ConfigsAsDicts(ast.NodeTransformer):
    def visit_Call(self, node: ast.Call) -> ast.AST:
        if ast.unparse(node.func) != "triton.Config" or len(node.args) != 1 or not isinstance(node.args[0], ast.Dict):
            raise ValueError(f"line {node.lineno} is not a literal triton.Config")
        names = [ast.Constant(option.arg) for option in node.keywords]
        return ast.Dict([*node.args[0].keys, *names], [*node.args[0].values, *(o.value for o in node.keywords)])


def read_rows(path: Path) -> list[dict[str, Any]]:
    """Each row's kernel, device, shape, and config with its host-side knobs."""
    content = path.read_bytes()
    try:
        table = json.loads(content) if path.suffix.lower() == ".json" else _constants(content)
        version = table["format"]
        if version <= FORMAT:
            return [_row(row) for row in table["rows"]]
    except (KeyError, SyntaxError, TypeError, ValueError) as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else error
        raise ValueError(f"{path} is not a table from `tuner export` ({cause}): export it again") from error
    raise ValueError(f"{path} has table format {version}, and this release reads up to {FORMAT}: upgrade triton-tuner")


def _row(row: dict[str, Any]) -> dict[str, Any]:
    config = {**row["config"], **row["host"]}
    return {"kernel": row["kernel"], "device": row["device"], "shape": dict(row["shape"]), "config": config}


def _constants(source: bytes) -> dict[str, Any]:
    constants = {}
    for statement in ast.parse(source).body:
        match statement:
            case ast.Assign(targets=[ast.Name(id="FORMAT" | "ROWS" as name)], value=value):
                constants[name.lower()] = ast.literal_eval(_ConfigsAsDicts().visit(value))
    return constants
