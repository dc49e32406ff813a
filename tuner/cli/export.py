from typing import Any

import click

from tuner import results
from tuner.cli import options


@click.command("export")
@options.out(".py", ".json")
@click.option("--kernel", metavar="NAME|FILE.py:NAME", help="Only this kernel. Checking your own needs its file.")
@click.option("--max-configs", type=click.IntRange(min=1), metavar="N", help="Keep the N configs that lose least.")
@click.option(
    "--device", default="auto", metavar="auto|none|xpu[:N]|cuda[:N]|cpu", help="Checks rows on odd shapes near them."
)
@options.db
@click.option("--allow-interpreter", is_flag=True, help="Also export rows that were timed in Triton's interpreter.")
def command(**request: Any) -> None:
    """Write the winners as a table of pinned configs."""
    from tuner.export import job

    built, cuts = job.run(job.Request(**request))
    rows = built["rows"]
    unchecked = sum(row["near"] is None for row in rows)
    click.echo(
        f"Wrote {len(rows)} row(s) to {request['out']}" + f", {unchecked} unchecked on other shapes" * bool(unchecked)
    )
    for cut in cuts:
        click.echo(cut)
    if any(row["timing"] == "interpreter" for row in rows):
        click.echo(results.INTERPRETER_NOTE)
