from typing import Any

import click

from tuner.cli import display, options


@click.command("bench")
@click.option("--suite", "name", required=True, metavar="NAME", help="A suite of docs/performance.md, such as attn.")
@options.device
@options.timer
@options.effort
@options.trials
@options.db
@options.as_json
def command(name: str, device: str, timer: str | None, as_json: bool, **search: Any) -> None:
    """Tune a suite's shapes, then time each winner beside torch's own kernels."""
    from tuner import backends, bench

    with display.progress() as watch:
        found = bench.run(name, backends.choose_device(device, timer), watch, **search)
    (display.print_json if as_json else display.print_suite)(found)
