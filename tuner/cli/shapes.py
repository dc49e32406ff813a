import contextlib
import sys
from typing import Any

import click

from tuner.cli import display, options
from tuner_db import format_kv


@click.command("shapes")
@options.sources
@options.as_json
def command(as_json: bool, **given: Any) -> None:
    """Show the shapes that a search would read from files or a model, with their counts."""
    from tuner.workloads.sources import Sources, gather

    # Whatever a user's template prints must not mix with the results.
    with contextlib.redirect_stdout(sys.stderr):
        entries = gather(Sources(**given))
    if as_json:
        named = given["model"] or not given["kernel"]
        display.print_json(
            [({"kernel": e.template.name} if named else {}) | {"shape": e.shape, "count": e.count} for e in entries]
        )
        return
    width = max(len(entry.template.name) for entry in entries)
    click.echo(f"{'count':>9}  {'kernel':<{width}}  shape")
    for entry in entries:
        click.echo(f"{entry.count:>9,}  {entry.template.name:<{width}}  {format_kv(entry.shape)}")
