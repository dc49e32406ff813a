"""Reads the constants of a .py table without running it.

Python's own parser needs 100 kB of memory for each row. So ROWS is rewritten as JSON and parsed as that, and only the
rest of the file goes to `ast`. ROWS does too if it uses syntax that neither export nor a code formatter writes.
"""

import ast
import json
import re
from collections.abc import Callable
from importlib.util import decode_source
from typing import Any

MAX_AST_CHARACTERS = 2**20

# A row is about 12 pieces, so this bounds only the time spent on a file that is no table.
_MAX_PIECES = 5_000_000
_ROWS_START = re.compile(r"^ROWS *= *(?=\[)", re.MULTILINE)
_GAP = r"(?:\s|\#.*\n){0,1000}"
_TOKEN = re.compile(
    rf"""
    # A run that is JSON but for its quotes. It is bounded, since the regex engine keeps state for each repeat.
      (?P<plain> (?: '[^'"\\\n]*' | "[^'"\\\n]*" | [\s\d:.{{}}+-]+ | (?<=\d)e | ,(?!{_GAP}[\]}})]) ){{1,1000}} )
    | (?P<option> \w{{1,99}} ) \ {{0,9}} =
    | (?P<word> [\[\]),] | None | True | False | triton\.Config\( )
    | (?P<text> '(?:[^'\\\n]|\\.){{0,9999}}' | "(?:[^"\\\n]|\\.){{0,9999}}" )
    | (?P<comment> \#.* )
    """,
    re.VERBOSE | re.ASCII,
)
# `triton.Config({...}, option=1)` becomes {"triton.Config": {...}, "option": 1}.
_CONFIG = "triton.Config"
# A comma is a word only before a closing bracket.
_WORDS = {",": "", "None": "null", "True": "true", "False": "false", f"{_CONFIG}(": f'{{"{_CONFIG}":', ")": "}"}

_ObjectHook = Callable[[dict[str, Any]], Any]


def loads(content: bytes, object_hook: _ObjectHook) -> dict[str, Any]:
    """Return FORMAT, SETUPS and ROWS as a .json table has them. `object_hook` may be applied to the dicts in ROWS."""
    source, rows, reason = decode_source(content), None, "it has no list named ROWS"
    if start := _ROWS_START.search(source):
        try:
            rows, end = _parse_list(source, start.end(), object_hook)
        except ValueError as error:
            reason = str(error)
        else:
            # Errors in the rest of the file keep their line numbers.
            source = source[: start.end()] + "(..." + "\n" * source.count("\n", start.end(), end) + ")" + source[end:]
            reason = f"it has over {MAX_AST_CHARACTERS // 2**20} MiB of code besides ROWS"
    if len(source) - source.count("\n") > MAX_AST_CHARACTERS:
        raise ValueError(reason)
    constants = _literal_constants(source)
    return constants | {"rows": rows} if constants.get("rows") is ... else constants


def _parse_list(source: str, start: int, object_hook: _ObjectHook) -> tuple[list[Any], int]:
    """Parse the list at `start` by way of JSON. Return it and the offset of its end, or raise ValueError."""

    def merge_config(value: dict[str, Any]) -> Any:
        return value.pop(_CONFIG) | value if type(value.get(_CONFIG)) is dict else object_hook(value)

    text, end = _as_json(source, start)
    try:
        return json.loads(text, object_hook=merge_config), end
    except json.JSONDecodeError as error:
        line = source.count("\n", 0, start) + error.lineno
        raise ValueError(f"line {line} is cut short, or is not a plain literal") from error


def _as_json(source: str, at: int) -> tuple[str, int]:
    """Rewrite a list as JSON, up to its end or the first thing that JSON has no form for. Also return that offset."""
    pieces: list[str] = []
    depth = 0
    while len(pieces) < _MAX_PIECES and (token := _TOKEN.match(source, at)):
        at, piece = token.end(), token[0]
        match token.lastgroup:
            case "plain":
                pieces.append(piece.replace("'", '"'))
            case "comment":
                pieces.append("")
            case "option":
                pieces.append(f'"{token["option"]}":')
            case "text":
                pieces.append(json.dumps(ast.literal_eval(piece)))
            case "word":
                pieces.append(_WORDS.get(piece, piece))
                depth += (piece == "[") - (piece == "]")
                if not depth:
                    break
    return "".join(pieces), at


def _literal_constants(source: str) -> dict[str, Any]:
    try:
        statements = ast.parse(source).body
    except MemoryError as error:
        # Python 3.11's parser raises this when its stack is full.
        raise RecursionError from error
    constants = {}
    for statement in statements:
        match statement:
            case ast.Assign(targets=[ast.Name(id="FORMAT" | "SETUPS" | "ROWS" as name)], value=value):
                constants[name.lower()] = ast.literal_eval(_ConfigsAsDicts().visit(value))
    return constants


class _ConfigsAsDicts(ast.NodeTransformer):
    """Rewrites each `triton.Config({...}, option=...)` as one dict literal."""

    def visit_Call(self, node: ast.Call) -> ast.AST:
        """Return the dict for a call, which must be of `triton.Config`."""
        if ast.unparse(node.func) != _CONFIG or len(node.args) != 1 or not isinstance(node.args[0], ast.Dict):
            raise ValueError(f"line {node.lineno} is not a literal triton.Config")
        names = [ast.Constant(option.arg) for option in node.keywords]
        return ast.Dict([*node.args[0].keys, *names], [*node.args[0].values, *(o.value for o in node.keywords)])
