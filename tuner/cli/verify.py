from pathlib import Path
from typing import Any

import click

from tuner import api, results
from tuner.cli import display, options
from tuner.errors import TunerError


@click.command("verify")
@click.argument("table", type=click.Path(path_type=Path))
@click.option("--kernel", "kernels", multiple=True, metavar="FILE.py:NAME", help="A template of your own. Repeatable.")
@options.device
@click.option("--timer", type=options.TIMERS, help="How a GPU is timed [default: as the table's rows were].")
@click.option("--slack", type=click.FloatRange(min=0), default=10, show_default=True, help="Slowdown allowed, in %.")
@click.option("--retune", is_flag=True, help="Search the rows that fail, and store the others, for a new export.")
@options.db
@options.as_json
def command(device: str, timer: str | None, slack: float, as_json: bool, **request: Any) -> None:
    """Check and time a table's rows again, after an upgrade. It exits 1 if one is wrong or has regressed."""
    with display.progress() as watch:
        verdicts = api.verify(
            kernel=request.pop("kernels"), device=device, timer=timer, slack=slack, progress=watch, **request
        )
    rows, timing = [each.to_dict() for each in verdicts], verdicts[0].timing
    if as_json:
        display.print_json({"timing": timing, "results": rows})
    else:
        display.print_verdicts(rows)
        if timing == "interpreter":
            click.echo(results.INTERPRETER_NOTE)
    mend = "`tuner export --out FILE` writes the mended table" if request["retune"] else "--retune searches them again"
    if failed := sum(each.failed for each in verdicts):
        raise TunerError(f"{failed} of {len(rows)} row(s) are wrong or have regressed: {mend}")
