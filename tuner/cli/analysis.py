"""The commands for studying a kernel or the search itself: `run`, `bench`, `screen` and `replay`."""

import math
from pathlib import Path
from typing import Any

import click

from tuner import results
from tuner.cli import display, options
from tuner.errors import TunerError
from tuner_db import format_kv, summarize_error


@click.command()
@options.kernel
@click.option("--shape", required=True, help="name=value pairs, or sizes as 64x64x64.")
@click.option("--config", default="", metavar="KNOB=a,...", help="Knobs that are left out take the default's values.")
@click.option("--dump-ir", type=click.Path(path_type=Path), metavar="DIR", help="Write each compile stage's IR here.")
@click.option("--target", default="cuda:90", show_default=True, help="The --dump-ir target if there is no GPU.")
@options.device
@options.timer
@options.timeout(60, "Limit on the compile, and on the run.")
@options.seed
@options.as_json
def run(device: str, timer: str | None, as_json: bool, **given: Any) -> None:
    """Compile, check and time one config, to reproduce a trial. Nothing is stored."""
    from tuner import backends, run_config

    chosen = backends.choose_device(device, timer)
    with display.progress():
        config, outcome = run_config.run(run_config.RunOptions(**given), chosen)
    if as_json:
        fields = {name: getattr(outcome, name) for name in ("status", "phase", "message", "us")}
        display.print_json({"config": config, "timing": chosen.timing, **fields})
    else:
        click.echo(f"{format_kv(config)}\n" + (f"ok: {outcome.us:,.2f} us" if outcome.us else outcome.message))
        if chosen.timing == "interpreter" and outcome.us:
            click.echo(results.INTERPRETER_NOTE)
    if outcome.status != "ok":
        raise TunerError(f"{outcome.status} at {outcome.phase}: {summarize_error(outcome.message)}")


@click.command("bench")
@click.option("--suite", "name", required=True, metavar="NAME", help="A suite of docs/performance.md, such as attn.")
@options.device
@options.timer
@options.effort
@options.trials
@options.seed
@options.db
@options.as_json
def bench_suite(name: str, device: str, timer: str | None, as_json: bool, **search: Any) -> None:
    """Tune a suite of shapes, and compare the results with torch's own kernels."""
    from tuner import backends, bench

    with display.progress() as progress:
        found = bench.run(name, backends.choose_device(device, timer), progress, **search)
    (display.print_json if as_json else display.print_suite)(found)


@click.command("screen")
@options.kernel
@click.option("--shape", required=True, help="name=value pairs, or sizes as 64x64x64.")
@click.option(
    "--target",
    required=True,
    metavar="xpu:pvc|xpu:bmg|xpu:b60|xpu:b70|cuda:90|hip:gfx942",
    help="The GPU to compile for.",
)
@click.option("--trials", type=click.IntRange(min=1), help="Compile only a sample of this many configs.")
@options.timeout(300, "Limit on one config's compile.")
@options.settings
@options.seed
@options.db
@options.as_json
def screen_configs(as_json: bool, **given: Any) -> None:
    """Compile configs with no GPU, and list the shared memory, registers, spills and block loads of each."""
    from tuner import screen
    from tuner.backends.base import USAGE_FIELDS

    with display.progress() as progress:
        update = progress(given["target"])
        screened = screen.run(screen.ScreenOptions(**given), lambda done, total: update(done, total, math.inf))
    blank = dict.fromkeys(USAGE_FIELDS)
    rows = [{"config": each.config, **blank, **each.kernel_metadata, "error": each.error or None} for each in screened]
    if as_json:
        display.print_json(rows)
    else:
        display.print_screened(rows)
    if not any(each.kernel_metadata for each in screened):
        raise TunerError(f"no config compiled: {summarize_error(screened[0].error)}")


@click.command("replay")
@click.argument("file", type=click.Path(path_type=Path), metavar="FILE.csv")
@click.option("--trials", type=click.IntRange(min=1), help="Configs per shape, invalid ones included.")
@options.effort
@click.option("--seeds", type=click.IntRange(1, 10_000), default=10, show_default=True, help="Searches of each shape.")
@click.option("--kernel", metavar="NAME|FILE.py:NAME", help="Use this template's cost model.")
@click.option("--target", default="cuda:90", show_default=True, help="The device that the cost model assumes.")
@click.option("--warm", is_flag=True, help="Warm-start each shape from the file's other shapes.")
@options.sampler
@options.as_json
def replay_search(as_json: bool, **given: Any) -> None:
    """Replay the search on recorded trials, with no GPU, and report how close it gets to the best config."""
    from tuner.search import replay

    with display.progress() as progress:
        update = progress("seeds")
        found = replay.run(replay.ReplayOptions(**given), lambda done, total: update(done, total, math.inf))
    (display.print_json if as_json else display.print_replay)(found)
