"""The `pin` command, which runs a program with its Triton kernels' configs taken from tables."""

import os
import signal
from pathlib import Path

import click

from tuner import program
from tuner.cli.help_text import Command
from tuner.errors import BadInput


@click.command(
    context_settings={"allow_interspersed_args": False},
    cls=Command,
    examples=["tuner pin --table table.json -- python train.py"],
)
@click.option(
    "--table",
    "tables",
    multiple=True,
    type=click.Path(exists=True, dir_okay=False, resolve_path=True, path_type=Path),
    metavar="FILE.json|.py",
    help="A table from `tuner tune` or `tuner export`. Repeatable: later ones win [default: $TUNER_TABLES].",
)
@click.option(
    "--on-miss",
    type=click.Choice(("autotune", "nearest", "error")),
    default="autotune",
    show_default=True,
    help="What an autotuned launch does if it has no row.",
)
@click.argument("command", nargs=-1, type=click.UNPROCESSED, metavar="-- COMMAND...")
def pin(tables: tuple[Path, ...], on_miss: str, command: tuple[str, ...]) -> None:
    """Run a program, unedited, with its Triton kernels' configs taken from a table."""
    program.check_command(command)
    inherited = [Path(path) for path in os.environ.get("TUNER_TABLES", "").split(os.pathsep) if path]
    # In $TUNER_TABLES the first entry wins.
    if not (paths := [path.expanduser().resolve() for path in (*reversed(tables), *inherited)]):
        raise BadInput("no table is given: add --table FILE, which `tuner tune` writes")
    # This comes before the tables are read, since importing torch changes the environment.
    environment = program.environment_calling("tuner_kernels.runtime.pinning:start")
    environment |= {"TUNER_TABLES": os.pathsep.join(map(str, paths)), "TUNER_ON_MISS": on_miss}
    for path in paths:
        _check_table(path)
    # Python ignores these two, and the program would inherit that.
    for ignored in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored, signal.SIG_DFL)
    try:
        os.execvpe(command[0], command, environment)
    except OSError as error:
        raise BadInput(f"{command[0]} cannot be run: {error.strerror}") from error


def _check_table(path: Path) -> None:
    if not path.is_file():
        raise BadInput(f"the table {path} is not a file: each of the program's processes must be able to read it")
    if os.pathsep in str(path):
        raise BadInput(f"the table's path {path} has a {os.pathsep!r}, which separates tables: rename it")
    from tuner_kernels.runtime import table_file

    try:
        table_file.read(path)
    except (OSError, ValueError) as error:
        raise BadInput(str(error)) from error
