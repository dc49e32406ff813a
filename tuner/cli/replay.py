import math
from pathlib import Path
from typing import Any

import click

from tuner.cli import display, options


@click.command("replay")
@click.argument("file", type=click.Path(path_type=Path), metavar="FILE.csv")
@click.option("--trials", type=click.IntRange(min=1), help="Configs per shape, invalid ones included.")
@options.effort
@click.option("--seeds", type=click.IntRange(min=1), default=10, show_default=True, help="Searches of each shape.")
@click.option("--kernel", metavar="NAME|FILE.py:NAME", help="Lend this template's cost model.")
@click.option("--target", default="cuda:90", show_default=True, help="The device that the cost model assumes.")
@click.option("--warm", is_flag=True, help="Search each shape after the file's others.")
@options.sampler
@options.as_json
def command(as_json: bool, **request: Any) -> None:
    """Run the search against a recorded landscape, with no GPU, and say how near the optimum it ends."""
    from tuner.search import replay

    with display.progress() as watch:
        update = watch("seeds")
        found = replay.run(replay.ReplayOptions(**request), lambda done, total: update(done, total, math.inf))
    (display.print_json if as_json else display.print_replay)(found)
