"""Finds the table rows that a user's own kernel cannot run, from what its source shows of its knobs."""

import ast
import inspect
import textwrap
from collections.abc import Callable, Iterable
from typing import Any

from tuner_kernels.hardware import Hardware
from tuner_kernels.runtime import knob_rules, launch_options
from tuner_kernels.runtime import table as tables
from tuner_kernels.runtime.table_file import Row, Table
from tuner_kernels.template import Config

_BRANCHES = (ast.If, ast.IfExp, ast.BoolOp, ast.For, ast.While)


def rules_for(kernel: Any, knobs: Iterable[str]) -> knob_rules.KnobRules:
    """Return rules that allow these knobs and the kernel's arguments, and know which must be powers of two."""
    anything = knob_rules.Values(lambda value: True, "any value")
    names = [name for name in (*knobs, *kernel.arg_names) if name not in launch_options.LAUNCH_OPTIONS]
    sizes = _arange_sizes(kernel)
    return knob_rules.KnobRules({name: knob_rules.TILE_SIZE if name in sizes else anything for name in names})


def device_problem(config: Config, hardware: Hardware) -> str | None:
    """Say why the device cannot run a config's launch options, or return None."""
    try:
        launch_options.check(launch_options.normalize(config, hardware), hardware)
    except ValueError as error:
        return str(error)
    return None


def warn_of_bad_rows(table: Table, kernel: str, hardware: Hardware, problem: Callable[[Row], str | None]) -> None:
    """Name a kernel's rows that have a problem, except those that were named when the table was loaded."""
    ours = {(kernel, model) for model in (hardware.name, tables.alias_of(hardware.name))}

    def new_problem(row: Row) -> str | None:
        unchecked = (row.kernel, row.device) in ours and not knob_rules.LAUNCH_OPTION_RULES.problem(row.knobs)
        return problem(row) if unchecked else None

    tables.warn_of_bad_rows(table, f"knobs of {kernel}", new_problem)


def _arange_sizes(kernel: Any) -> set[str]:
    """Return each NAME for which the kernel always runs `arange(0, NAME)`, and so needs a power of two."""
    while not hasattr(kernel, "src") and hasattr(kernel, "fn"):
        kernel = kernel.fn
    try:
        # Only the interpreter's kernels do not keep their source.
        function: Any = ast.parse(getattr(kernel, "src", "") or textwrap.dedent(inspect.getsource(kernel))).body[0]
    except (OSError, SyntaxError):
        return set()
    sizes = set()
    for statement in function.body:
        nodes = list(ast.walk(statement))
        # Triton does not compile the code that a constant condition skips.
        if any(isinstance(node, ast.Return) for node in nodes):
            break
        for node in () if any(isinstance(node, _BRANCHES) for node in nodes) else nodes:
            match node:
                case ast.Call(func=ast.Attribute(attr="arange"), args=[ast.Constant(0), ast.Name(name)]):
                    sizes.add(name)
    assigned = {node.id for node in ast.walk(function) if isinstance(node, ast.Name) and type(node.ctx) is ast.Store}
    return sizes - assigned
