from pathlib import Path

import click

from tuner import results
from tuner.cli import options
from tuner.files import write_atomically


@click.command("report")
@options.out(".html")
@options.db
def command(out: Path, db: str) -> None:
    """Write a self-contained page that shows each search and what it gained."""
    from tuner_reports import render

    write_atomically(out, render(results.read(db, None)))
    click.echo(f"Wrote {out}")
