from pathlib import Path
from typing import Any

import click

from tuner import results
from tuner.cli import display, options
from tuner.errors import TunerError
from tuner_db import format_kv, summarize_error


@click.command("run")
@options.kernel
@click.option("--shape", required=True, help="name=value pairs, or sizes as 64x64x64.")
@click.option("--config", default="", metavar="KNOB=a,...", help="Knobs that are left out take the default's values.")
@click.option("--dump-ir", type=click.Path(path_type=Path), metavar="DIR", help="Write each stage of the compile here.")
@click.option("--target", default="cuda:90", show_default=True, help="What --dump-ir compiles for, with no GPU.")
@options.device
@options.timer
@options.timeout(60, "Limit on the compile, and on the run.")
@options.seed
@options.as_json
def command(device: str, timer: str | None, as_json: bool, **request: Any) -> None:
    """Compile, check and time one config, to reproduce a trial. Nothing is stored."""
    from tuner import backends, run_config

    chosen = backends.choose_device(device, timer)
    with display.progress():
        config, outcome = run_config.run(run_config.RunOptions(**request), chosen)
    if as_json:
        fields = {name: getattr(outcome, name) for name in ("status", "phase", "message", "us")}
        display.print_json({"config": config, "timing": chosen.timing, **fields})
    else:
        click.echo(f"{format_kv(config)}\n" + (f"ok: {outcome.us:,.2f} us" if outcome.us else outcome.message))
        if chosen.timing == "interpreter" and outcome.us:
            click.echo(results.INTERPRETER_NOTE)
    if outcome.status != "ok":
        raise TunerError(f"{outcome.status} at {outcome.phase}: {summarize_error(outcome.message)}")
