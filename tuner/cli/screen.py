"""The `screen` command, which compiles configs with no GPU, and compares the results with a baseline file."""

from pathlib import Path
from typing import Any

import click

from tuner.cli import display, options
from tuner.cli.help_text import Command
from tuner.errors import BadInput, TunerError
from tuner_db import summarize_error

_SUBJECT = ("kernel", "shape", "target")
_SAMPLING = ("trials", "settings", "seed")


@click.command(
    "screen",
    cls=Command,
    examples=[
        "tuner screen --kernel gemm --shape 4096x4096x4096 --target xpu:pvc --trials 20",
        "tuner screen --kernel gemm --shape 512x512x512 --target cuda:90 --trials 8 --baseline b.json --update",
        "tuner screen --baseline b.json",
    ],
)
@click.option("--kernel", metavar="NAME|FILE.py:NAME", help="A built-in template, or your own.")
@click.option("--shape", help="name=value pairs, or sizes as 64x64x64.")
@click.option("--target", metavar="xpu:pvc|xpu:bmg|xpu:b60|xpu:b70|cuda:90|hip:gfx942", help="The GPU to compile for.")
@click.option("--trials", type=click.IntRange(min=1), help="Compile only a sample of this many configs.")
@click.option(
    "--baseline",
    type=click.Path(dir_okay=False, path_type=Path),
    metavar="FILE.json",
    help="Compile this file's configs again. Exit 1 on new spills, or lost block loads or matrix instructions.",
)
@click.option("--update", is_flag=True, help="Write the results to the baseline file, in place of comparing them.")
@options.slack(10, "Growth allowed in the spills of a config that spills in the baseline file.")
@options.timeout(300, "Limit on one config's compile.")
@options.settings
@options.seed
@options.db
@options.as_json
def screen_configs(baseline: Path | None, update: bool, slack: float, as_json: bool, **given: Any) -> None:
    """Compile configs with no GPU, and list the shared memory, registers, spills and block loads of each.

    It needs --kernel, --shape and --target. With --baseline they are optional, and choose among its screenings.
    """
    missing = [f"--{name}" for name in _SUBJECT if given[name] is None]
    if baseline is None:
        options.refuse(("update", "slack"), "is for a baseline file: add --baseline FILE.json")
        if missing:
            raise BadInput(f"missing {' and '.join(missing)}: give --kernel, --shape and --target, or --baseline")
        _list(given, as_json)
        return
    if missing or not update:
        options.refuse(_SAMPLING, "chooses new configs for the file: add --kernel, --shape, --target and --update")
    if update:
        options.refuse(("slack", "as_json"), "is for a comparison: drop it, or --update")
        _update(baseline.expanduser(), given, is_new=not missing)
    else:
        _compare(baseline.expanduser(), given, slack, as_json)


def _list(given: dict[str, Any], as_json: bool) -> None:
    from tuner import screen

    with display.progress() as progress:
        screened = screen.run(screen.ScreenOptions(**given), progress(given["target"]))
    (display.print_json if as_json else display.print_screened)(list(map(screen.as_row, screened)))
    if not any(each.kernel_metadata for each in screened):
        raise TunerError(f"no config compiled: {summarize_error(screened[0].error)}")


def _update(path: Path, given: dict[str, Any], is_new: bool) -> None:
    from tuner import screen
    from tuner.baseline import compare

    with display.progress() as progress:
        if is_new:
            entries = compare.add(path, screen.ScreenOptions(**given), progress)
        else:
            selection = compare.Selection(path, *map(given.get, _SUBJECT))
            entries = compare.update(selection, given["timeout_s"], progress)
    for entry in entries:
        click.echo(entry.title)
        display.print_screened(entry.configs)
    click.echo(f"Wrote {sum(len(entry.configs) for entry in entries)} config(s) to {path}")


def _compare(path: Path, given: dict[str, Any], slack: float, as_json: bool) -> None:
    from tuner.baseline import compare

    with display.progress() as progress:
        selection = compare.Selection(path, *map(given.get, _SUBJECT))
        screenings = compare.compare(selection, slack / 100, given["timeout_s"], progress)
    reason = compare.failure(screenings)
    if as_json:
        display.print_json({"ok": reason is None, "screenings": screenings})
    else:
        display.print_baseline_verdicts(screenings)
    if reason:
        raise TunerError(reason)
