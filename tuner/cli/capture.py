"""The commands that record a program's kernels: `capture`, and `tune`, which also searches and exports them."""

import contextlib
import dataclasses
import math
import re
import signal
import sys
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click

from tuner import api, program
from tuner.capture import folder, tuning
from tuner.capture.folder import CaptureOptions
from tuner.cli import display, options, search
from tuner.cli.help_text import Command
from tuner.errors import BadInput, ProgramFailed, TunerError
from tuner.files import check_replaceable
from tuner.results import INTERPRETER_NOTE
from tuner.search.options import SearchOptions
from tuner_db import Store, format_kv

_UNITS = {"": 1, "k": 2**10, "m": 2**20, "g": 2**30, "t": 2**40}
# Everything from the first word of the command on is the program's.
_SETTINGS = {"allow_interspersed_args": False}


def _size(context: click.Context, parameter: click.Parameter, text: str) -> int:
    if not (found := re.fullmatch(r"(\d{1,15}(?:\.\d+)?)\s*([kmgt]?)i?b?", text.strip().lower())):
        raise click.BadParameter(f"{text!r} is not a size: give one such as 500M or 16G")
    return int(float(found[1]) * _UNITS[found[2]])


def _recording(command: Any) -> Any:
    """Adds the program's command, and the options that say what to record."""
    text = "Only kernels whose module and name contain this, where * stands for any text. Repeatable."
    command = click.option("--kernel", multiple=True, metavar="PATTERN", help=text)(command)
    limit, text = f"{folder.MAX_BYTES // 2**30}G", "Limit on the tensors that are saved."
    size = click.option("--max-size", default=limit, callback=_size, metavar="SIZE", show_default=True, help=text)
    return click.argument("command", nargs=-1, type=click.UNPROCESSED, metavar="-- COMMAND")(size(command))


@click.command(context_settings=_SETTINGS, cls=Command, examples=["tuner capture --out launches -- python train.py"])
@click.option("--out", required=True, type=click.Path(path_type=Path), metavar="DIR", help="The folder to write.")
@_recording
@options.settings
def capture(out: Path, command: tuple[str, ...], kernel: tuple[str, ...], max_size: int, settings: Any) -> None:
    """Run a program once with no autotuning, and record its Triton launches for `search --capture`."""
    with _exit_on_sigterm():
        status = tuning.run_command(command, out, CaptureOptions(kernel, max_size, settings))
    launches = tuning.read(out)
    rows = [
        (
            f"{each.calls:,}",
            len(each.listed) if each.autotuned else "-",
            f"{each.nbytes / 2**20:,.1f}",
            each.kernel,
            format_kv(each.shape),
        )
        for each in launches
    ]
    if rows:
        display.print_table(">>><<", [("calls", "configs", "MiB", "kernel", "key"), *rows])
        click.echo(f"Captured {len(rows)} launch(es) in {out}. It holds your data and code, so keep it private.")
    _check_program(status, len(launches))


@click.command(context_settings=_SETTINGS, cls=Command, examples=["tuner tune --out table.json -- python train.py"])
@options.out(*api.TABLE_SUFFIXES)
@_recording
@options.searching
@click.option("--server", hidden=True)  # only to say why it is refused
@options.max_configs
@options.allow_interpreter
def tune(
    *,
    out: Path,
    command: tuple[str, ...],
    kernel: tuple[str, ...],
    max_size: int,
    widen: bool | None,
    device: str,
    ray: str | None,
    timer: str | None,
    server: str | None,
    db: str,
    max_configs: int | None,
    allow_interpreter: bool,
    as_json: bool,
    **searching: Any,
) -> None:
    """Tune the Triton kernels that a program launches, with no edits: capture, search and export in one."""
    from tuner.search.scheduler import choose_executor

    if server:
        raise BadInput(search.NO_CAPTURE_ON_SERVER)
    # Mistakes must show before the program has run.
    limits = SearchOptions(**searching)
    program.check_command(command)
    check_replaceable(out, "table")
    executor = choose_executor(device, ray, timer)
    if (interpreted := executor.timing == "interpreter") and not allow_interpreter:
        raise BadInput(
            "this would time kernels in the interpreter, which says nothing about a GPU: pass --allow-interpreter"
        )
    with Store(db, create=True):
        pass

    widen = tuning.widens(widen, executor)
    recorded = CaptureOptions(kernel, max_size, limits.settings, plain_kernels=widen or bool(limits.settings))
    with (
        _exit_on_sigterm(),
        tempfile.TemporaryDirectory(prefix="tuner-capture-") as scratch,
        # The workers take seconds to start, so they do that while the program runs.
        executor.keeping_workers(None, limits.timeout_s, math.inf) as workers,
    ):
        environment = {"TRITON_INTERPRET": "1"} if interpreted else {}
        status = tuning.run_command(command, Path(scratch), recorded, environment, quiet_stdout=as_json)
        if not (count := len(folder.read_launches(Path(scratch)))) and status:
            _check_program(status, 0)
        with display.progress() as progress:
            found = tuning.search(Path(scratch), kernel, widen, limits, workers, db, progress)
    display.print_results(found, as_json)
    written = tuning.export(out, found, db, allow_interpreter, max_configs)
    if not as_json:
        # The results above already end with that note.
        written = dataclasses.replace(written, remarks=[each for each in written.remarks if each != INTERPRETER_NOTE])
    with contextlib.redirect_stdout(sys.stderr if as_json else sys.stdout):
        display.print_export(written)
    _check_program(status, count)
    search.raise_failure(found)


def _check_program(status: int, launches: int) -> None:
    if status:
        kept = f"The {launches} launch(es) before that were captured" if launches else "Nothing was captured"
        raise ProgramFailed(f"the program exited with status {status}. {kept}", status)
    if not launches:
        raise TunerError("no Triton launch was captured: check --kernel, and that Python runs without -I, -E or -S")


@contextlib.contextmanager
def _exit_on_sigterm() -> Iterator[None]:
    """Unwind on SIGTERM and SIGHUP, so that the program is stopped and a temporary capture is removed."""
    signals = (signal.SIGTERM, signal.SIGHUP) if threading.current_thread() is threading.main_thread() else ()
    # Under nohup, SIGHUP stays ignored.
    replaced = [each for each in signals if signal.getsignal(each) == signal.SIG_DFL]
    for each in replaced:
        signal.signal(each, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        for each in replaced:
            signal.signal(each, signal.SIG_DFL)
