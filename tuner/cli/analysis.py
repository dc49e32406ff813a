"""The commands for studying a kernel or the search itself: `run`, `bench` and `replay`."""

import math
from pathlib import Path
from typing import Any

import click

from tuner import results
from tuner.cli import display, options
from tuner.cli.help_text import Command
from tuner.errors import TunerError
from tuner.search.options import SearchOptions
from tuner_db import format_kv, summarize_error


@click.command(
    cls=Command, examples=["tuner run --kernel gemm --shape 4096x4096x4096 --config BLOCK_M=128,num_stages=3"]
)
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


@click.command(
    "bench", cls=Command, examples=["tuner bench --suite attn", "tuner bench --model config.json --layers 8"]
)
@click.option("--suite", "name", metavar="NAME", help="Such as attn, decode or gemm. An unknown name lists them all.")
@click.option("--model", metavar="config.json|FOLDER|HUB_ID", help="A Hugging Face model, built with random weights.")
@click.option("--layers", type=click.IntRange(min=1), metavar="N", help="Keep only the model's first N layers.")
@click.option("--prefill", callback=options.token_counts, metavar="512,4096", help="Prompt lengths to time.")
@click.option("--batch", callback=options.token_counts, metavar="1,32", help="Batch sizes to time decoding at.")
@click.option("--context", type=click.IntRange(min=1), metavar="N", help="Tokens before decoding [default: 512].")
@click.option("--steps", type=click.IntRange(min=1), metavar="N", help="Tokens to decode [default: 8].")
@click.option("--rounds", type=click.IntRange(min=1), metavar="N", help="Timed runs of each model [default: 15].")
@click.option("--mode", "modes", type=click.Choice(["eager", "compiled"]), multiple=True, help="[default: both]")
@options.device
@options.timer
@options.effort
@options.trials
@options.seed
@options.db
@options.as_json
def bench_suite(
    name: str | None, model: str | None, device: str, timer: str | None, as_json: bool, **given: Any
) -> None:
    """Tune a suite of shapes or a model, and compare the results with torch's own kernels."""
    search = {option: given.pop(option) for option in ("effort", "trials", "seed")}
    db, sizes = given.pop("db"), {option: value for option, value in given.items() if value}
    if (name is None) == (model is None):
        raise click.UsageError("give either --suite or --model")
    if sizes and model is None:
        raise click.UsageError("a suite has its own sizes: drop the model's options, or give --model")
    from tuner import backends, bench

    chosen = backends.choose_device(device, timer)
    with display.progress() as progress:
        if model is None:
            found = bench.run(str(name), chosen, progress, db, **search)
        else:
            from tuner import model_bench

            found = model_bench.run(model, model_bench.Sizes(**sizes), chosen, progress, db, SearchOptions(**search))
    (display.print_json if as_json else display.print_suite if model is None else display.print_model_bench)(found)


@click.command("replay", cls=Command, examples=["tuner replay gemm.csv --kernel gemm --effort quick"])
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
